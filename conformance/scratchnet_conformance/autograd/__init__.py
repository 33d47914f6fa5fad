"""The check of anything that torch can differentiate: a Function, a kernel or a module."""
