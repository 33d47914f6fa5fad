"""Storing what torch says, and replaying it without torch."""
