"""A whole model that fails: in which layer and pass, and which known bug of that layer fits."""
