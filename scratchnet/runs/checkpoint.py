"""A network's parameters on disk, in the form that its torch twin's load_state_dict takes."""

import os

import numpy as np

from ..network import Network
from ..plumbing.errors import InputError, require, require_type
from ..plumbing.files import Output
from ..plumbing.storage import decode, encode

FORMAT_VERSION = 1
CHECKPOINT = Output("checkpoint", rb'.{8}\{"__metadata__":\{"scratchnet":"[^}]*format\W+checkpoint')


def _activation(network: Network) -> str | None:
    """Of the hidden layers. No parameter's shape would tell it."""
    return network.layers[1].name if network.sizes[2:] else None


def save_checkpoint(path: str | os.PathLike[str], network: Network) -> None:
    require_type(network, Network, "save_checkpoint takes a network, such as run.network")
    require(np.isfinite(network.flat).all(), f"{path}: not written, as the weights are not finite")
    header = {"activation": activation} if (activation := _activation(network)) else {}
    CHECKPOINT.write(path, encode(network.parameters, "checkpoint", FORMAT_VERSION, **header))


def load_checkpoint(path: str | os.PathLike[str], network: Network) -> None:
    parameters, header = decode(path, "checkpoint", FORMAT_VERSION)
    largest = np.finfo(network.flat.dtype).max
    try:
        activation = header.get("activation", own := _activation(network))
        require(own in (None, activation), f"it was trained with {activation}, not {own}")
        require(
            all((np.abs(a.astype(float)) <= largest).all() for a in parameters.values()),
            f"it holds NaN, infinity or numbers too large for {network.flat.dtype}",
        )
        network.load(parameters)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
