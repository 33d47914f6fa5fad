"""The mnist recipe as a plain torch script, the peer of the whole `scratchnet train` command."""

import sys

import torch
from torch.utils.data import DataLoader

from scratchnet_reference import TWINS

EPOCHS, BATCH = 15, 64


def main(root, in_memory):
    torch.manual_seed(0)
    train = (twin := TWINS["mnist"]()).data(root)
    loader = DataLoader(train, BATCH, shuffle=True)
    x, y = train.data.flatten(1) / 255, train.targets

    def epoch():
        rows = torch.randperm(len(x)).split(BATCH)
        return ((x[some], y[some]) for some in rows) if in_memory else loader

    for _ in twin.train((batch for _ in range(EPOCHS) for batch in epoch()), EPOCHS * len(loader)):
        pass
    test = twin.data(root, train=False)
    print((twin.model(test.data.flatten(1) / 255).argmax(1) == test.targets).float().mean().item())


if __name__ == "__main__":
    main(sys.argv[1], in_memory=len(sys.argv) > 2)
