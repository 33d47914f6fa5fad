"""check_training: the user's own loop in lockstep with a torch twin."""
