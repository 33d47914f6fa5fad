"""Model-written sound components in the styles of NumPy libraries, and the calls that check them."""  # noqa: E501
