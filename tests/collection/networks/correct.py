"""Small networks as one op: correct samples."""

from ..registry import correct
from .parts import conv_net_like, mlp_like


@correct
def mlp():
    """The slope of tanh is factored as (1 - a)(1 + a)."""
    return mlp_like(lambda z, a: (1 - a) * (1 + a))


@correct
def conv_net():
    """The input's gradient is a convolution with the kernel turned half a circle."""
    return conv_net_like(lambda kernel: kernel[:, :, ::-1, ::-1])
