"""The milestones with hidden layers."""

from functools import partial
from pathlib import Path

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD
from torch.utils.data import Dataset

from .twin import Twin


def xor(lr: float = 13.0) -> Twin:
    model = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 1), nn.Sigmoid())
    return Twin(model, F.mse_loss, partial(SGD, lr=lr))


def ball(lr: float = 0.5) -> Twin:
    model = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
    return Twin(model, F.binary_cross_entropy, partial(SGD, lr=lr))


def mnist_small(lr: float = 0.3) -> Twin:
    model = nn.Sequential(
        nn.Linear(784, 16), nn.Sigmoid(), nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 10)
    )
    return Twin(model, F.cross_entropy, partial(SGD, lr=lr), cosine=True)


def mnist(lr: float = 0.15) -> Twin:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = partial(SGD, lr=lr, momentum=0.9, weight_decay=1e-4)
    return Twin(model, F.cross_entropy, optimizer, cosine=True)


def mnist_dataset(root: Path, train: bool) -> Dataset[tuple[object, int]]:
    """Flattened images in [0, 1], from the four unpacked files under `root/MNIST/raw`."""
    from torchvision import datasets, transforms  # slow to import, and needed only here

    flatten = transforms.Compose([transforms.ToTensor(), nn.Flatten(0)])
    dataset: Dataset[tuple[object, int]] = datasets.MNIST(root, train, transform=flatten)
    return dataset
