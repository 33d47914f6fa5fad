"""The twins' data sets, each of (input, target) pairs for a DataLoader."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


def one_example(inputs: Sequence[float], target: float) -> TensorDataset:
    return TensorDataset(torch.tensor([inputs]), torch.tensor([[target]]))


def truth_table(table: str) -> TensorDataset:
    bits = torch.tensor([0.0, 1.0])
    outputs = torch.tensor([[float(output)] for output in table])
    return TensorDataset(torch.cartesian_prod(bits, bits), outputs)


def ball_patches(noise: float, boost: float, seed: int = 0) -> TensorDataset:
    """NumPy draws the numbers, so that one seed gives both sides the same patches."""
    rng, line = np.random.default_rng(seed), torch.arange(8)
    labels, patches = torch.from_numpy(rng.integers(0, 2, (400, 1))), []
    for has_ball in labels:
        patches.append(torch.from_numpy(rng.normal(0.3, noise, 64)))
        if has_ball:
            offsets = torch.cartesian_prod(line, line) - torch.from_numpy(rng.integers(2, 6, 2))
            patches[-1][offsets.square().sum(1) <= 2] += boost
    return TensorDataset(torch.stack(patches).clamp(0, 1).float(), labels.float())


def digit_images(root: Path, train: bool = True, *more: nn.Module) -> Dataset[Any]:
    """In [0, 1], from the four unpacked files under `root/MNIST/raw`."""
    from torchvision import datasets, transforms  # slow to import, and needed only here

    transform = transforms.Compose([transforms.ToTensor(), *more])
    dataset: Dataset[Any] = datasets.MNIST(root, train, transform=transform)
    return dataset


def digit_rows(root: Path, train: bool = True) -> Dataset[Any]:
    return digit_images(root, train, nn.Flatten(0))
