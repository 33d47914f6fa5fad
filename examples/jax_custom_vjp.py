"""Checks a JAX `custom_vjp`. `jax.vjp` already has the form of a forward and its cache."""

import jax
import jax.numpy as jnp


@jax.custom_vjp
def softplus(x):
    return jnp.logaddexp(x, 0)


softplus.defvjp(lambda x: (softplus(x), x), lambda x, g: (g * jax.nn.sigmoid(x),))


def forward(x):
    return jax.vjp(softplus, jnp.asarray(x))


def backward(upstream, pull_back):
    return pull_back(jnp.asarray(upstream))


if __name__ == "__main__":
    from scratchnet_conformance import check_op

    # JAX compiles for each new shape, so a few sizes are named.
    sizes = {"n": [1, 33], "f": [4, 129]}
    print(check_op(forward, backward, like="softplus", sizes=sizes, dtype="bfloat16"))
