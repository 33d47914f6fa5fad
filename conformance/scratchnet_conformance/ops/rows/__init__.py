"""The known ops, a file for each family. A new one is one more row there."""

from . import activations, attention, dense, dropout, losses, norms, softmax, windows

FAMILIES = (dense, activations, softmax, losses, norms, dropout, windows, attention)
OPS = {name: row for family in FAMILIES for name, row in family.ROWS.items()}
