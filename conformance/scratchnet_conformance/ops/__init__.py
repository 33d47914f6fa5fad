"""check_op: one forward and backward pair against one torch function."""
