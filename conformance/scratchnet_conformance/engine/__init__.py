"""The search for a failing example, and the way from many attempts to one verdict."""
