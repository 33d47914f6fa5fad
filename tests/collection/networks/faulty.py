"""Small networks as one op: faulty samples."""

from ..registry import faulty
from .parts import conv_net_like, mlp_like


@faulty("wrong-argument")
def mlp_slope_given_the_input():
    """1 - a² is computed from the activation's input."""
    return mlp_like(lambda z, a: 1 - z * z)


@faulty("transpose", "other", "missing-term")
def conv_net_kernel_transposed_not_flipped():
    """The kernel is transposed for the input's gradient, where it should be turned."""
    return conv_net_like(lambda kernel: kernel.swapaxes(2, 3))
