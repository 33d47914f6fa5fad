"""Ways to look at a run: trace, gradcheck, sweep, and why it went wrong."""
