"""Correct dropout, with masks that are stored, packed or made again from a key."""

import numpy as np

from scratchnet_conformance import layer
from tests.collection.registry import correct, op


@correct
def dropout_flips_coins_row_by_row():
    """Inverted dropout that flips a weighted coin for each unit of each example."""
    rng = np.random.default_rng(311)

    def forward(x, p=0.5):
        rows, units = x.shape
        mask = np.zeros((rows, units))
        if p < 1:
            for i in range(rows):
                mask[i] = rng.binomial(1, 1 - p, units) / (1 - p)
        return x * mask, mask

    def backward(g, mask):
        return g * mask

    return op(forward, backward, like="dropout")


@correct
def dropout_rebuilds_each_block_from_a_key():
    """Dropout that saves only a key, from which each block of the mask is drawn again."""
    keys = np.random.default_rng(312)

    def apply(a, key, p):
        flat = a.flatten()
        gain = 1 / (1 - p) if p < 1 else 0.0
        for block, start in enumerate(range(0, flat.size, 1024)):
            stream = np.random.Generator(np.random.Philox(key=key, counter=[0, block, 0, 0]))
            part = flat[start : start + 1024]
            part[:] = np.where(stream.random(part.size) >= p, part * gain, 0)
        return flat.reshape(a.shape)

    def forward(x, p=0.5, training=True):
        cache = int(keys.integers(2**62)), p if training else 0.0
        return apply(x, *cache), cache

    def backward(g, cache):
        return apply(g, *cache)

    return op(forward, backward, like="dropout")


@correct
def dropout_keeps_its_mask_as_packed_bits():
    """Single precision dropout from random whole numbers, with eight flags to a byte."""
    rng = np.random.default_rng(313)

    def forward(x, p=0.5):
        keep = rng.integers(2**32, size=x.shape, dtype=np.int64) >= round(p * 2**32)
        gain = x.dtype.type(1 / (1 - p) if p < 1 else 0)
        return np.where(keep, x * gain, 0), (np.packbits(keep.ravel()), gain)

    def backward(g, cache):
        bits, gain = cache
        keep = np.unpackbits(bits, count=g.size).reshape(g.shape)
        return np.where(keep == 1, g * gain, 0)

    return op(forward, backward, like="dropout", dtype="float32")


@correct
def dropout_module_with_an_evaluation_mode():
    """A dropout object for any rank that divides the survivors by the chance of surviving."""
    rng = np.random.default_rng(314)

    class Dropout:
        def __init__(self, p=0.5, training=True):
            self.survival = 1 - p if training else 1.0

        def forward(self, x):
            self.kept = rng.uniform(size=x.shape) < self.survival
            return self.backward(x)

        def backward(self, g):
            return np.divide(g, self.survival, out=np.zeros(g.shape), where=self.kept)

    return op(*layer(Dropout), like="dropout", shapes="(n,t,f)")
