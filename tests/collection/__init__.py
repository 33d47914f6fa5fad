"""Model-written implementations, faulty, correct and conventional, with model-made labels."""
