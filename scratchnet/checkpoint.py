"""A network's parameters on disk, in the form that its torch twin's load_state_dict takes."""

import os

import numpy as np

from .errors import InputError, require, require_type
from .files import Output
from .network import Network
from .storage import decode, encode

FORMAT_VERSION = 1
CHECKPOINT = Output("checkpoint", rb'.{8}\{"__metadata__":\{"scratchnet":"[^}]*format\W+checkpoint')


def save_checkpoint(path: str | os.PathLike[str], network: Network) -> None:
    require_type(network, Network, "save_checkpoint takes a network, such as run.network")
    require(np.isfinite(network.flat).all(), f"{path}: not written, as the weights are not finite")
    content = encode(
        network.parameters, "checkpoint", FORMAT_VERSION, activation=network.activation
    )
    CHECKPOINT.write(path, content)


def load_checkpoint(path: str | os.PathLike[str], network: Network) -> None:
    parameters, header = decode(path, "checkpoint", FORMAT_VERSION)
    largest = np.finfo(network.flat.dtype).max
    try:
        activation = header.get("activation", network.activation)
        require(
            activation == network.activation or len(network.sizes) == 2,
            f"it was trained with {activation}, not {network.activation}",
        )
        require(
            all((np.abs(a.astype(float)) <= largest).all() for a in parameters.values()),
            f"it holds NaN, infinity or numbers too large for {network.flat.dtype}",
        )
        network.load(parameters)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
