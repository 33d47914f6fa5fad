"""scratchnet's ops, optimisers and training step, in the forms that the public checks take."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from scratchnet.convolution import CONV2D, FLATTEN, MAX_POOL2D
from scratchnet.data.examples import Batch, Data
from scratchnet.losses import LOSSES
from scratchnet.network import Network
from scratchnet.ops import ACTIVATIONS, LINEAR, Array, Op
from scratchnet.runs.options import takes_images
from scratchnet.runs.training import Run

stage = pytest.mark.scratchnet_stage
needs_torch = pytest.mark.scratchnet_needs_torch


def identity(x: Any) -> Any:
    return x.clone()


def step(x: Any) -> Any:
    return x.sign().relu()


def flatten(x: Any) -> Any:
    return x.flatten(1)


# An op or loss that has no twin here fails by its missing key.
TWINS: dict[str, dict[str, Any]] = {
    "linear": {"like": "linear"},
    "linear-without-bias": {"like": "linear", "shapes": "(n,i),(o,i)"},
    "identity": {"like": identity, "shapes": "(n,f)"},
    "step": {"like": step, "shapes": "(n,f)"},
    "sigmoid": {"like": "sigmoid"},
    "tanh": {"like": "tanh"},
    "relu": {"like": "relu"},
    "softmax": {"like": "softmax"},
    "log-softmax": {"like": "log_softmax"},
    "conv2d": {"like": "conv2d"},
    "max_pool2d": {"like": "max_pool2d"},
    "flatten": {"like": flatten, "shapes": "(n,c,h,w)"},
    "mse": {"like": "mse_loss"},
    "bce": {"like": "binary_cross_entropy"},
    "bce-logits": {"like": "binary_cross_entropy_with_logits"},
    "cross-entropy": {"like": "cross_entropy"},
}
OURS: dict[str, Op] = {"linear": LINEAR, "linear-without-bias": LINEAR, **ACTIVATIONS, **LOSSES}
OURS |= {"conv2d": CONV2D, "max_pool2d": MAX_POOL2D, "flatten": FLATTEN}
# A baseline from before these existed is not asked for them.
convolutional = pytest.mark.scratchnet_newer(name="mnist-conv and its ops")


def milestone(name: str, *rest: str) -> Any:
    marks = [pytest.mark.scratchnet_milestone(name=name), *[convolutional] * (name == "mnist-conv")]
    return pytest.param(name, *rest, marks=marks)


def data_of(name: str, images: Data) -> dict[str, Any]:
    return {"data": images} if takes_images(name) else {}


def as_maker(kind: Any) -> Any:
    def make(params: list[Array], **hyper: Any) -> Any:
        optimizer = kind(params, **hyper)

        def step(grads: list[Array], lr: float) -> None:
            optimizer.lr = lr
            optimizer.step(grads)

        return step

    vars(make)["__signature__"] = inspect.signature(kind)
    return make


def as_op(network: Network) -> Op:
    def forward(x: Array, *parameters: Array) -> Any:
        network.load(dict(zip(network.parameters, parameters)))
        return network.forward(x)

    def backward(upstream: Array, caches: Any) -> Any:
        network.backward(upstream, caches)
        grad_x = network.layers[0].op.backward(network.signals[0], caches[0])[0]
        return grad_x, *network.gradients.values()

    return Op(forward, backward)


def as_loop(run: Run) -> Callable[..., Iterator[Any]]:
    def train(params: dict[str, Array], batches: list[Batch], lr: float = run.recipe.lr) -> Any:
        network = (lesson := run.fork(lr=lr).lesson).network
        network.load(params)
        for loss in lesson.train(batches, len(batches)):
            yield loss, network.parameters, network.gradients

    return train
