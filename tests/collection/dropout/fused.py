"""Correct dropout, as kernels that store little, a library object and a plain lesson."""

import numpy as np

from scratchnet_conformance import layer
from tests.collection.registry import correct, op


@correct
def dropout_replays_a_counter_stream():
    """Each block of 256 draws from its own counter, and the backward keeps only the key."""
    keys = np.random.default_rng(11)

    def apply(values, key, p):
        flat = values.ravel()
        out = np.zeros_like(flat)
        for block, start in enumerate(range(0, flat.size if p < 1 else 0, 256)):
            stream = np.random.Generator(np.random.Philox(key=key, counter=[0, block, 0, 0]))
            part = flat[start : start + 256]
            out[start : start + 256] = np.where(stream.random(part.size) >= p, part / (1 - p), 0)
        return out.reshape(values.shape)

    def forward(x, p=0.5, training=True):
        cache = int(keys.integers(2**62)), p if training else 0.0
        return apply(x, *cache), cache

    def backward(g, cache):
        return apply(g, *cache)

    return op(forward, backward, like="dropout")


@correct
def dropout_packs_its_mask_into_bits():
    """Random 32-bit words are compared with a threshold, and the mask is kept as packed bits."""
    rng = np.random.default_rng(12)

    def forward(x, p=0.5):
        keep = rng.integers(2**32, size=x.shape) >= round(p * 2**32)
        gain = x.dtype.type(1 / (1 - p) if p < 1 else 0)
        return np.where(keep, x * gain, 0), (np.packbits(keep.ravel()), gain)

    def backward(g, cache):
        bits, gain = cache
        return np.where(np.unpackbits(bits, count=g.size).reshape(g.shape), g * gain, 0)

    return op(forward, backward, like="dropout", dtype="float32")


@correct
def dropout_module_with_an_eval_mode():
    """A dropout object of any rank that multiplies by a scaled binomial mask while training."""
    rng = np.random.default_rng(13)

    class Dropout:
        def __init__(self, p=0.5, training=True):
            self.keep = 1 - p if training else 1.0

        def forward(self, x):
            self.factor = rng.binomial(1, self.keep, x.shape).astype(x.dtype)
            if self.keep > 0:
                self.factor /= self.keep
            return x * self.factor

        def backward(self, g):
            return g * self.factor

    return op(*layer(Dropout), like="dropout")


@correct
def dropout_flips_a_coin_per_unit():
    """Two loops flip a fair coin for each unit and double the survivors."""
    rng = np.random.default_rng(14)

    def forward(x):
        rows, columns = x.shape
        mask = np.zeros((rows, columns))
        for i in range(rows):
            for j in range(columns):
                if rng.random() < 0.5:
                    mask[i, j] = 2.0
        return x * mask, mask

    def backward(g, mask):
        return g * mask

    return op(forward, backward, like="dropout")
