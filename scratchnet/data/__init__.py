"""Examples to learn from: made here, or read from the files that people have."""
