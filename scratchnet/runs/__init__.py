"""From a milestone and its options to a trained network, its record and its checkpoint."""
