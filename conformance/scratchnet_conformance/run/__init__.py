"""Running checks: from a call, under pytest and from the command line."""
