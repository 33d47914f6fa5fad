"""The torch side: its float64 values, their worst-case rounding, and its settings."""
