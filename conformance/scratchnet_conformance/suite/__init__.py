"""The shipped suite: holds scratchnet to its twins, through the public checks alone."""
