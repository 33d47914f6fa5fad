"""Small candidates that several tests share."""

from scratchnet import ops


def mean_bias(g, cache):
    return *ops.linear_backward(g, cache)[:2], g.mean(0)


def sigmoid(x):
    return ops.sigmoid(x)[0]


def slope_of_output(y):
    return y * (1 - y)


def sgd(params, lr):
    def step(grads):
        for p, g in zip(params, grads):
            p -= lr * g

    return step
