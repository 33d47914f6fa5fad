"""One check for each component, written from the manual alone and with no accept=."""

from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import torch

from scratchnet_conformance import (
    array_graph,
    check_op,
    check_optimizer,
    elementwise,
    layer,
    loss,
    per_tensor,
    renamed,
)

from . import caffe_like, course_autograd, functional_kit, keras_like, notebook, textbook

CALLS = {}


def call(function):
    CALLS[function.__name__] = function
    return function


@call
def keras_like_dense():
    def make(w, b):
        dense = keras_like.Dense(w.shape[1])
        # The weights exist only after build, which returns None.
        return dense.build(w.shape[:1]) or dense

    return check_op(
        *layer(
            make,
            params=["params.kernel", "params.bias"],
            grads=["grads.kernel", "grads.bias"],
            forward="call",
        ),
        like="linear",
    )


@call
def keras_like_conv2d():
    def make(w, b, strides=1):
        conv = keras_like.Conv2D(w.shape[3], w.shape[0], strides)
        return conv.build(w.shape[:3]) or conv

    return check_op(
        *layer(
            make,
            params=["params.kernel", "params.bias"],
            grads=["grads.kernel", "grads.bias"],
            forward="call",
        ),
        like="conv2d",
    )


@call
def keras_like_max_pooling2d():
    pair = layer(keras_like.MaxPooling2D, forward="__call__")
    return check_op(*pair, like="max_pool2d")


@call
def keras_like_batch_normalization():
    def make(gamma, beta, momentum=0.99, epsilon=1e-3, training=True):
        norm = keras_like.BatchNormalization(momentum, epsilon)
        return norm.build(gamma.shape) or norm

    return check_op(
        *layer(
            make,
            params=["params.gamma", "params.beta"],
            grads=["grads.gamma", "grads.beta"],
            forward="call",
            state={"running_mean": "moving_mean", "running_var": "moving_variance"},
        ),
        like="batch_norm",
    )


@call
def keras_like_dropout():
    pair = layer(lambda rate, training: keras_like.Dropout(rate), forward="call")
    return check_op(*pair, like="dropout")


@call
def keras_like_add():
    pair = layer(keras_like.Add, forward="__call__")
    return check_op(*pair, like=torch.add, shapes="(n,f),(n,f)")


@call
def keras_like_concatenate():
    pair = layer(lambda: keras_like.Concatenate(), forward="__call__")
    return check_op(*pair, like=lambda a, b: torch.cat([a, b], -1), shapes="(n,f),(n,g)")


@call
def keras_like_categorical_crossentropy():
    cost = keras_like.CategoricalCrossentropy()
    pair = loss(lambda p, t: cost(t, p), lambda p, t: cost.gradient(t, p))
    return check_op(*pair, like="cross_entropy")


@call
def keras_like_adam():
    def make(params, learning_rate, beta_1, beta_2, epsilon):
        adam = keras_like.Adam(learning_rate, beta_1, beta_2, epsilon)
        return lambda grads: adam.apply_gradients(zip(grads, params, strict=True))

    return check_optimizer(make, like="Adam")


@call
def keras_like_rmsprop():
    class OneTensor(keras_like.RMSprop):
        def update(self, param, grad):
            return self.get_updates([param], [grad])[0]

    return check_optimizer(per_tensor(OneTensor, update="update"), like="RMSprop")


@call
def caffe_like_inner_product():
    pair = layer(
        lambda w, b: caffe_like.InnerProductLayer(w.shape[1], w.shape[0]),
        params=["blobs.0.data", "blobs.1.data"],
        grads=["blobs.0.diff", "blobs.1.diff"],
        forward="fprop",
        backward="bprop",
        reset="clear_param_diffs",
    )
    return check_op(*pair, like="linear")


@call
def caffe_like_convolution():
    pair = layer(
        lambda w, b, stride=1, pad=0: caffe_like.ConvolutionLayer(
            w.shape[1], w.shape[0], w.shape[2], stride, pad
        ),
        params=["blobs.0.data", "blobs.1.data"],
        grads=["blobs.0.diff", "blobs.1.diff"],
        forward="fprop",
        backward="bprop",
        reset="clear_param_diffs",
    )
    return check_op(*pair, like="conv2d")


@call
def caffe_like_ave_pooling():
    pair = layer(caffe_like.AvePoolingLayer, forward="fprop", backward="bprop")
    return check_op(*pair, like="avg_pool2d")


@call
def caffe_like_leaky_relu():
    pair = layer(caffe_like.LeakyReLULayer, forward="fprop", backward="bprop")
    return check_op(*pair, like="leaky_relu")


@call
def caffe_like_eltwise_product():
    pair = layer(caffe_like.EltwiseProductLayer, forward="fprop", backward="bprop")
    return check_op(*pair, like=torch.mul, shapes="(n,f),(n,f)")


@call
def caffe_like_embed():
    pair = layer(
        lambda w: caffe_like.EmbedLayer(*w.shape),
        params=["blobs.0.data"],
        grads=["blobs.0.diff"],
        forward="fprop",
        backward="bprop",
        reset="clear_param_diffs",
    )
    return check_op(*pair, like="embedding")


@call
def caffe_like_softmax_with_loss():
    cost = caffe_like.SoftmaxWithLossLayer()
    return check_op(*loss(cost.fprop, cost.bprop), like="cross_entropy")


@call
def caffe_like_euclidean_loss():
    cost = caffe_like.EuclideanLossLayer()
    return check_op(*loss(cost.fprop, cost.bprop), like="mse_loss")


@call
def caffe_like_sgd_solver():
    def make(params, lr, momentum, weight_decay):
        solver = caffe_like.SGDSolver(map(caffe_like.Blob, params), lr, momentum, weight_decay)
        # The solver takes no gradients: it reads them from its blobs.
        return lambda grads: (
            [np.copyto(blob.diff, g) for blob, g in zip(solver.blobs, grads, strict=True)],
            solver.apply_update(),
            [blob.data for blob in solver.blobs],
        )[-1]

    return check_optimizer(make, like="SGD")


@call
def caffe_like_adagrad_solver():
    def make(params, lr, eps):
        solver = caffe_like.AdaGradSolver(map(caffe_like.Blob, params), lr, eps)
        return lambda grads: (
            [np.copyto(blob.diff, g) for blob, g in zip(solver.blobs, grads, strict=True)],
            solver.apply_update(),
            [blob.data for blob in solver.blobs],
        )[-1]

    return check_optimizer(make, like="Adagrad")


@call
def textbook_affine():
    pair = layer(
        lambda w, b: textbook.Affine(w.shape[1], w.shape[0]), params=["W", "b"], grads=["dW", "db"]
    )
    return check_op(*pair, like="linear")


@call
def textbook_sigmoid():
    return check_op(*layer(textbook.Sigmoid), like="sigmoid")


@call
def textbook_tanh():
    return check_op(*elementwise(textbook.tanh, textbook.tanh_prime), like="tanh")


@call
def textbook_softmax():
    return check_op(*layer(textbook.Softmax), like="softmax")


@call
def textbook_batch_norm():
    pair = layer(
        lambda gamma, beta: textbook.BatchNorm(gamma.size),
        params=["gamma", "beta"],
        grads=["dgamma", "dbeta"],
        state={"running_mean": "running_mu", "running_var": "running_var"},
    )
    return check_op(*pair, like="batch_norm")


@call
def textbook_rnn_cell():
    pair = layer(
        lambda wx, wh, b: textbook.RNNCell(wx.shape[1], wx.shape[0]),
        params=["Wx", "Wh", "b"],
        grads=["dWx", "dWh", "db"],
    )
    # torch's own cell has two biases, and this one has one.
    return check_op(
        *pair,
        like=lambda x, h, wx, wh, b: torch.tanh(wx @ x + wh @ h + b),
        shapes="(i,n),(h,n),(h,i),(h,h),(h,1)",
    )


@call
def textbook_quadratic_cost():
    pair = loss(textbook.QuadraticCost.value, textbook.QuadraticCost.derivative)
    return check_op(*pair, like="mse_loss")


@call
def textbook_softmax_cost():
    cost = textbook.SoftmaxCost()
    return check_op(*loss(cost.forward, cost.backward), like="cross_entropy")


@call
def textbook_gradient_descent():
    def make(eta):
        return SimpleNamespace(update=partial(textbook.gradient_descent, eta=eta))

    return check_optimizer(per_tensor(make, update="update"), like="SGD")


@call
def textbook_momentum():
    make = renamed(per_tensor(textbook.Momentum, update="update"), momentum="mu")
    return check_optimizer(make, like="SGD")


@call
def notebook_fully_connected():
    pair = layer(
        lambda w, b: notebook.FullyConnected(*w.shape),
        params=["weights", "biases"],
        grads=["weights_grad", "biases_grad"],
        forward="forward_pass",
        backward="backward_pass",
        reset="flush_gradients",
    )
    return check_op(*pair, like="linear")


@call
def notebook_projection():
    pair = layer(
        lambda w: notebook.Projection(*w.shape),
        params=["w"],
        grads=["grad_w"],
        forward="forward_pass",
        backward="backward_pass",
    )
    return check_op(*pair, like="linear")


@call
def notebook_elu():
    elu = notebook.ELU()
    return check_op(*elementwise(elu, elu.gradient), like="elu")


@call
def notebook_relu():
    pair = layer(
        notebook.ReLU,
        forward="forward_pass",
        backward="backward_pass",
        output="output",
        input_grad="input_error",
    )
    return check_op(*pair, like="relu")


@call
def notebook_layer_norm():
    pair = layer(
        lambda scale, shift: notebook.LayerNorm(scale.size),
        params=["parameters.scale", "parameters.shift"],
        grads=["gradients.scale", "gradients.shift"],
        forward="forward_pass",
        backward="backward_pass",
        reset="flush_gradients",
    )
    return check_op(*pair, like="layer_norm")


@call
def notebook_word_vectors():
    pair = layer(
        lambda w: notebook.WordVectors(*w.shape),
        params=["table"],
        grads=["table_grad"],
        forward="forward_pass",
        backward="backward_pass",
    )
    return check_op(*pair, like="embedding")


@call
def notebook_mse():
    pair = loss(lambda y, t: notebook.mse(t, y), lambda y, t: notebook.mse_prime(t, y))
    return check_op(*pair, like="mse_loss")


@call
def notebook_log_loss():
    cost = notebook.LogLoss()
    pair = loss(lambda p, t: cost.loss(t, p), lambda p, t: cost.gradient(t, p))
    return check_op(*pair, like="binary_cross_entropy")


@call
def notebook_adam():
    return check_optimizer(per_tensor(notebook.Adam, update="update"), like="Adam")


@call
def notebook_adagrad():
    def make(params, step_size):
        adagrad = notebook.Adagrad(step_size)
        return lambda grads: adagrad.update(dict(enumerate(params)), dict(enumerate(grads)))

    return check_optimizer(make, like="Adagrad")


@call
def course_autograd_add():
    pair = array_graph(course_autograd.Tensor, course_autograd.add)
    return check_op(*pair, like=torch.add, shapes="(n,f),(f)")


@call
def course_autograd_multiply():
    pair = array_graph(course_autograd.Tensor, course_autograd.multiply)
    return check_op(*pair, like=torch.mul, shapes="(n,1),(1,f)")


@call
def course_autograd_matmul():
    pair = array_graph(course_autograd.Tensor, course_autograd.matmul)
    return check_op(*pair, like="matmul")


@call
def course_autograd_square():
    pair = array_graph(course_autograd.Tensor, course_autograd.square)
    return check_op(*pair, like=torch.square, shapes="(n,f)")


@call
def course_autograd_swish():
    pair = array_graph(course_autograd.Tensor, course_autograd.swish)
    return check_op(*pair, like="silu")


@call
def course_autograd_linear():
    pair = array_graph(course_autograd.Tensor, course_autograd.linear)
    return check_op(*pair, like="linear")


@call
def course_autograd_log_softmax():
    pair = array_graph(course_autograd.Tensor, course_autograd.log_softmax)
    return check_op(*pair, like="log_softmax")


@call
def course_autograd_layer_norm():
    pair = array_graph(course_autograd.Tensor, course_autograd.layer_norm)
    return check_op(*pair, like="layer_norm")


@call
def course_autograd_softmax_loss():
    pair = array_graph(course_autograd.Tensor, course_autograd.softmax_loss)
    return check_op(*pair, like="cross_entropy")


@call
def course_autograd_mse_loss():
    pair = array_graph(course_autograd.Tensor, course_autograd.mse_loss)
    return check_op(*pair, like="mse_loss")


@call
def functional_kit_affine():
    return check_op(functional_kit.affine_forward, functional_kit.affine_backward, like="linear")


@call
def functional_kit_softplus():
    return check_op(
        functional_kit.softplus_forward, functional_kit.softplus_backward, like="softplus"
    )


@call
def functional_kit_gelu():
    return check_op(functional_kit.gelu_forward, functional_kit.gelu_backward, like="gelu")


@call
def functional_kit_max_pool():
    def forward(x, kernel_size, stride):
        pool_param = {"height": kernel_size, "width": kernel_size, "stride": stride}
        return functional_kit.max_pool_forward(x, pool_param)

    return check_op(forward, functional_kit.max_pool_backward, like="max_pool2d")


@call
def functional_kit_batchnorm():
    def forward(x, gamma, beta, eps=1e-5):
        return functional_kit.batchnorm_forward(x, gamma, beta, {"mode": "train", "eps": eps})

    return check_op(forward, functional_kit.batchnorm_backward, like="batch_norm")


@call
def functional_kit_dropout():
    def forward(x, p, training):
        return functional_kit.dropout_forward(x, p, training)

    return check_op(forward, functional_kit.dropout_backward, like="dropout")


@call
def functional_kit_logistic_loss():
    both = functional_kit.logistic_loss
    pair = loss(lambda y, t: both(y, t)[0], lambda y, t: both(y, t)[1])
    return check_op(*pair, like="binary_cross_entropy_with_logits")


@call
def functional_kit_huber_loss():
    both = functional_kit.huber_loss
    pair = loss(lambda y, t: both(y, t)[0], lambda y, t: both(y, t)[1])
    return check_op(*pair, like="huber_loss")


@call
def functional_kit_rmsprop():
    def make(learning_rate, decay_rate, epsilon):
        config = {"learning_rate": learning_rate, "decay_rate": decay_rate, "epsilon": epsilon}
        # The state comes back as a new dict, which the next step needs.
        return SimpleNamespace(
            update=lambda w, dw: (
                new := functional_kit.rmsprop(w, dw, config),
                config.update(new[1]),
                new[0],
            )[-1]
        )

    return check_optimizer(per_tensor(make, update="update"), like="RMSprop")


@call
def functional_kit_adam():
    def make(params, lr, b1, b2, eps):
        now, moments, t = (
            dict(enumerate(params)),
            functional_kit.adam_init(dict(enumerate(params))),
            count(1),
        )
        return lambda grads: (
            new := functional_kit.adam_step(
                now, dict(enumerate(grads)), moments, next(t), lr, b1, b2, eps
            ),
            now.update(new[0]),
            moments.update(new[1]),
            list(now.values()),
        )[-1]

    return check_optimizer(make, like="Adam")
