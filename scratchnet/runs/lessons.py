"""From a lesson to its recipe, and from a recipe back to a lesson."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..data.examples import Data
from ..layers import Activation, Conv2d, Flatten, Layer, Linear, MaxPool2d
from ..lesson import Lesson
from ..losses import LOSSES
from ..milestones.gates import Perceptron
from ..network import Network
from ..optimizers import OPTIMIZERS
from ..plumbing.errors import InputError, require
from .recipe import Recipe

# Under the same name in both.
SHARED = "epochs batch_size descended_share loss_offset spread weights first_bias".split()  # noqa: SIM905
# What decides a network's layers.
FORM = ("hidden", "activation", "output", "bias", "kernel")


def recipe_of(lesson: Lesson) -> Recipe:
    network, (first, *others) = lesson.network, lesson.network.layers
    form: dict[str, Any] = {"activation": others[0].name} if network.sizes[2:] else {}
    form |= {"kernel": first.shapes["weight"][-1]} if first.name == "conv2d" else {}
    loss = next(name for name, op in LOSSES.items() if op.forward is lesson.loss.forward)
    return Recipe(
        hidden=network.sizes[1:-1],
        loss=loss,
        optimizer=lesson.optimizer.func.__name__.lower(),
        schedule="cosine" if lesson.cosine else "constant",
        dtype=network.flat.dtype.name,
        regression=loss == "mse" and network.layers[-1].name == "linear",
        bias="bias" in first.shapes,
        **form,
        **lesson.optimizer.keywords,
        **{name: getattr(lesson, name) for name in SHARED},
    )


def layers_of(recipe: Recipe, data: Data) -> list[Layer]:
    size, *image = data.train.x.shape[1:]
    layers: list[Layer] = []
    require(bool(recipe.kernel) == bool(image), "images need a kernel, and rows take none")
    for width in recipe.hidden:
        if recipe.kernel:
            layers += [Conv2d(size, width, recipe.kernel), Activation(recipe.activation)]
            layers += [MaxPool2d(2)]
            image = [(side - recipe.kernel + 1) // 2 for side in image]
            text = f"nothing is left of the image after {len(layers) // 3} layers of filters"
            require(min(image) > 0, f"{text}; take fewer, or a smaller kernel than {recipe.kernel}")
        else:
            layers += [Linear(size, width, recipe.bias), Activation(recipe.activation)]
        size = width
    layers += [Flatten()] if image else []
    layers += [Linear(size * int(np.prod(image)), data.outputs, recipe.bias)]
    return layers if recipe.output == "identity" else [*layers, Activation(recipe.output)]


def suits(own: Lesson, recipe: Recipe, data: Data) -> bool:
    """Whether a lesson's own layers still serve, after these options and on these data."""
    was = recipe_of(own)
    with suppress(InputError):
        if all(getattr(was, name) == getattr(recipe, name) for name in FORM):
            output, _ = own.network.forward(data.train.inputs(slice(1), was.dtype))
            return output.shape == (1, data.outputs)
    return False


def lesson_of(
    recipe: Recipe, data: Data, layers: list[Layer], copies: tuple[int, ...] = ()
) -> Lesson:
    """Its parameters are all zero."""
    return (Perceptron if recipe.rule == "perceptron" else Lesson)(
        Network(*layers, dtype=recipe.dtype, copies=copies),
        LOSSES[recipe.loss],
        partial(OPTIMIZERS[recipe.optimizer], **recipe.hyper),
        lambda: data,
        cosine=recipe.schedule == "cosine",
        **{name: getattr(recipe, name) for name in SHARED},
    )
