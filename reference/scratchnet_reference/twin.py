"""What every twin is made of, and the ordinary PyTorch loop that trains it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler
from torch.utils.data import Dataset


@dataclass
class Twin:
    model: nn.Module
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[..., Optimizer]  # still to be given the parameters
    data: Callable[..., Dataset[Any]] | None = None
    cosine: bool = False
    descended_share: float = 1.0  # the delta rule descends half of the loss that it reports

    def backward(self, x: Tensor, target: Tensor) -> Tensor:
        """Leave the gradients in `.grad` and return the loss."""
        loss = self.loss(self.model(x), target)
        (loss if self.descended_share == 1 else loss * self.descended_share).backward()
        return loss.detach()

    def scheduler(self, optimizer: Optimizer, steps: int) -> LRScheduler | None:
        return CosineAnnealingLR(optimizer, T_max=steps) if self.cosine else None

    def train(self, batches: Iterable[tuple[Tensor, Tensor]], steps: int) -> Iterator[Tensor]:
        """Yield each batch's loss, from before its update."""
        optimizer = self.optimizer(self.model.parameters())
        scheduler = self.scheduler(optimizer, steps)
        for x, target in batches:
            optimizer.zero_grad()
            loss = self.backward(x, target)
            optimizer.step()
            if scheduler:
                scheduler.step()
            yield loss
