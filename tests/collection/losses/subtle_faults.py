"""Loss functions, each with one fault."""

import numpy as np

from tests.collection.registry import faulty, op


@faulty("block", "indexing", "labels", "mask", "missing-term")
def target_on_a_vocabulary_tile_edge_is_missed():
    """The forward misses the target's logit when it is the first of any tile but the first."""

    def forward(logits, target):
        shifted = logits - logits.max(1, keepdims=True)
        total, picked = np.zeros((2, len(logits)), logits.dtype)
        owner = np.maximum(target - 1, 0) // 32
        for number, start in enumerate(range(0, logits.shape[1], 32)):
            tile = shifted[:, start : start + 32]
            total += np.exp(tile).sum(1)
            hit = start + np.arange(tile.shape[1]) == target[:, None]
            picked += np.where(owner == number, np.where(hit, tile, 0).sum(1), 0)
        return (np.log(total) - picked).mean(), (shifted, total, target)

    def backward(g, cache):
        shifted, total, target = cache
        d = np.exp(shifted) / total[:, None]
        d[np.arange(len(d)), target] -= 1
        return g * d / len(d)

    return op(forward, backward, like="cross_entropy")
