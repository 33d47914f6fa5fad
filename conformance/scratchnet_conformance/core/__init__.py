"""What every part of the checker shares. Nothing here needs torch or Hypothesis."""
