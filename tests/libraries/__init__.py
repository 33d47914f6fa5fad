"""Model-written sound components in the styles of libraries, and the calls that check them."""
