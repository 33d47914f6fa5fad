"""Normal noise, read from a new place of one fixed table each time, which costs nothing to draw."""

import functools
import random
from collections.abc import Iterator

import torch
from torch import Tensor

PIECE = 2**16  # elements at a time, so that the temporaries stay in the cache
DROPPED_BITS = 38  # values that agree in their first 14 bits count as equal


@functools.cache
def _table(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(4 * PIECE, dtype=torch.float64, generator=generator).to(device)


@functools.cache
def _factors(device: torch.device, unit: float) -> Tensor:
    return 1 + unit * _table(device)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    first = tensors[0]
    if first.numel() <= PIECE:
        yield tensors
    elif len(first) == 1:
        yield from _pieces(*(tensor[0] for tensor in tensors))
    else:
        rows = max(PIECE // first[0].numel(), 1)
        for parts in zip(*(tensor.split(rows) for tensor in tensors)):
            yield from _pieces(*parts)


class Noise:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def _place(self) -> int:
        return self.random.randrange(3 * PIECE)

    def _like(self, tensor: Tensor, table: Tensor) -> Tensor:
        return table.as_strided((tensor.numel(),), (1,), self._place()).view(tensor.shape)

    def scale(self, value: Tensor, unit: float) -> None:
        """Relative noise, which leaves zeros and infinities as they are."""
        for (piece,) in _pieces(value):
            piece.mul_(self._like(piece, _factors(value.device, unit)))

    def shift(self, value: Tensor, size: Tensor, unit: float) -> None:
        """Equal values round alike, and their errors add up. So they share half of the noise."""
        table = _table(value.device)
        shared = table[self._place() :]
        for piece, scale in _pieces(value, size):
            places = (piece.double().view(torch.int64) >> DROPPED_BITS).bitwise_and_(PIECE - 1)
            piece.addcmul_(shared.take(places).add_(self._like(piece, table)), scale, value=unit)
