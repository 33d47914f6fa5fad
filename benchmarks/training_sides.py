"""The contenders of the training benchmarks. Each returns a function that does the timed work."""

import warnings
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np

import scratchnet

# By name: the milestone, what is changed, and how many steps are timed.
WORK = {
    "and": ("and", {}, 2000),
    "xor": ("xor", {}, 2000),
    "mnist-small, batch 32": ("mnist-small", {}, 1000),
    "mnist, SGD, batch 32": ("mnist", {"batch_size": 32}, 1500),
    "mnist, SGD, batch 64": ("mnist", {}, 1500),
    "mnist, Adam, batch 64": ("mnist", {"optimizer": "adam"}, 1500),
    "784-1024-1024-10, batch 256": ("mnist", {"hidden": (1024, 1024), "batch_size": 256}, 20),
}


def prepared(work, data):
    name, changes, steps = WORK[work]
    images = {"data": data} if "mnist" in name else {}
    return scratchnet.prepare(name, epochs=30_000, **changes, **images), steps


def ours(run, steps):
    """What `scratchnet train` times, the gathering and scaling of each batch included."""
    losses = run.lesson.train(chain.from_iterable(iter(run.batches, None)), run.steps)

    def work():
        with run.threads():
            for loss in islice(losses, steps):
                float(loss)

    return work


def floor(run, steps):
    """The matrix products of those steps and nothing else."""
    x, _ = next(run.batches())
    shapes = list(pairwise(run.network.sizes))
    arrays = [
        [np.ones(shape, x.dtype) for shape in ((len(x), ins), (outs, ins), (len(x), outs))]
        for ins, outs in shapes
    ]

    def work():
        for _ in range(steps):
            for index, (x, weight, upstream) in enumerate(arrays):
                x @ weight.T, upstream.T @ x, index and upstream @ weight

    return work


def torch_twin(run):
    import torch

    from scratchnet_conformance.training.examples import twin_of

    twin = twin_of(run)
    twin.model.to(getattr(torch, run.recipe.dtype))
    twin.model.load_state_dict({k: torch.tensor(v) for k, v in run.network.parameters.items()})
    return twin


def peer(run, steps, fused=False, compiled=False):
    """Scaled tensors already in memory, indexed by a permutation, with no DataLoader."""
    import torch

    twin = torch_twin(run)
    x, y = map(torch.from_numpy, run.batch(slice(None)))
    optimizer = twin.optimizer(twin.model.parameters(), fused=fused)
    scheduler, size = twin.scheduler(optimizer, run.steps), run.recipe.batch_size

    def loss_of(x, y):
        return twin.loss(twin.model(x), y)

    loss_of = torch.compile(loss_of) if compiled else loss_of

    def batches():
        while True:
            if size is None:
                yield x, y
            else:
                whole = torch.randperm(len(x))[: len(x) // size * size]
                yield from ((x[rows], y[rows]) for rows in whole.split(size))

    stream = batches()

    def work():
        for batch in islice(stream, steps):
            optimizer.zero_grad()
            loss_of(*batch).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()

    return work


def scikit_learn(run, steps):
    from sklearn.neural_network import MLPClassifier

    recipe = run.recipe
    size = recipe.batch_size or len(run.data.train)
    rows = np.arange(steps * size) % len(run.data.train)
    x, y = run.data.train.inputs(rows, recipe.dtype), run.data.train.y[rows].ravel()
    model = MLPClassifier(
        recipe.hidden,
        activation={"sigmoid": "logistic"}.get(recipe.activation, recipe.activation),
        solver=recipe.optimizer,
        alpha=recipe.weight_decay or 0.0,
        batch_size=size,
        learning_rate_init=recipe.lr,
        momentum=recipe.momentum,
        nesterovs_momentum=False,
        max_iter=1,
    )
    warnings.simplefilter("ignore")
    return lambda: model.fit(x, y)


SIDES = {
    "scratchnet": ours,
    "torch eager": peer,
    "torch fused": partial(peer, fused=True),
    "torch.compile": partial(peer, fused=True, compiled=True),
    "scikit-learn": scikit_learn,
    "floor": floor,
}
