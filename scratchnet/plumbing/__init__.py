"""Errors, files and threads. Nothing here is about networks."""
