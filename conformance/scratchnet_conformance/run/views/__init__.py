"""Ways to show one result: the terminal and the HTML page."""
