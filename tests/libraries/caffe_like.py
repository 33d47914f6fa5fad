"""fprop/bprop layers whose parameters are blobs; diffs add up until they are cleared."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Blob:
    def __init__(self, data):
        self.data = np.array(data, dtype=float)
        self.diff = np.zeros_like(self.data)


def gaussian_blob(*shape):
    return Blob(0.1 * np.random.randn(*shape))


class Layer:
    blobs = ()

    def clear_param_diffs(self):
        for blob in self.blobs:
            blob.diff = np.zeros_like(blob.data)


class InnerProductLayer(Layer):
    def __init__(self, num_input, num_output):
        self.blobs = [gaussian_blob(num_output, num_input), Blob(np.zeros(num_output))]

    def fprop(self, bottom):
        assert bottom.ndim == 2, "flatten the bottom first"
        self.bottom = bottom
        return bottom @ self.blobs[0].data.T + self.blobs[1].data

    def bprop(self, top_diff):
        self.blobs[0].diff += top_diff.T @ self.bottom
        self.blobs[1].diff += top_diff.sum(axis=0)
        return top_diff @ self.blobs[0].data


class ConvolutionLayer(Layer):
    def __init__(self, channels, num_output, kernel_size, stride=1, pad=0):
        self.stride = stride
        self.pad = pad
        weight = gaussian_blob(num_output, channels, kernel_size, kernel_size)
        self.blobs = [weight, Blob(np.zeros(num_output))]

    def fprop(self, bottom):
        weight, bias = self.blobs[0].data, self.blobs[1].data
        assert bottom.ndim == 4 and bottom.shape[1] == weight.shape[1]
        p, s = self.pad, self.stride
        padded = np.pad(bottom, ((0, 0), (0, 0), (p, p), (p, p)))
        self.padded_shape = padded.shape
        self.cols = sliding_window_view(padded, weight.shape[2:], axis=(2, 3))[:, :, ::s, ::s]
        return np.einsum("nchwij,ocij->nohw", self.cols, weight) + bias[:, None, None]

    def bprop(self, top_diff):
        weight = self.blobs[0].data
        self.blobs[0].diff += np.einsum("nchwij,nohw->ocij", self.cols, top_diff)
        self.blobs[1].diff += top_diff.sum(axis=(0, 2, 3))
        p, s = self.pad, self.stride
        h, w = top_diff.shape[2:]
        diff = np.zeros(self.padded_shape)
        for i, j in np.ndindex(*weight.shape[2:]):
            part = np.einsum("nohw,oc->nchw", top_diff, weight[:, :, i, j])
            diff[:, :, i : i + s * h : s, j : j + s * w : s] += part
        return diff[:, :, p : diff.shape[2] - p, p : diff.shape[3] - p]


class AvePoolingLayer(Layer):
    def __init__(self, kernel_size, stride):
        self.kernel_size = kernel_size
        self.stride = stride

    def fprop(self, bottom):
        k, s = self.kernel_size, self.stride
        self.bottom_shape = bottom.shape
        return sliding_window_view(bottom, (k, k), axis=(2, 3))[:, :, ::s, ::s].mean(axis=(4, 5))

    def bprop(self, top_diff):
        k, s = self.kernel_size, self.stride
        h, w = top_diff.shape[2:]
        diff = np.zeros(self.bottom_shape)
        for i, j in np.ndindex(k, k):
            diff[:, :, i : i + s * h : s, j : j + s * w : s] += top_diff / k**2
        return diff


class LeakyReLULayer(Layer):
    def __init__(self, negative_slope=0.1):
        self.negative_slope = negative_slope

    def fprop(self, bottom):
        self.slope = np.where(bottom > 0, 1.0, self.negative_slope)
        return bottom * self.slope

    def bprop(self, top_diff):
        return top_diff * self.slope


class EltwiseProductLayer(Layer):
    def fprop(self, left, right):
        assert left.shape == right.shape, "bottoms must have one shape"
        self.left, self.right = left, right
        return left * right

    def bprop(self, top_diff):
        return top_diff * self.right, top_diff * self.left


class EmbedLayer(Layer):
    def __init__(self, input_dim, num_output):
        self.blobs = [gaussian_blob(input_dim, num_output)]

    def fprop(self, bottom):
        assert np.issubdtype(bottom.dtype, np.integer), "indices must be integers"
        self.bottom = bottom
        return self.blobs[0].data[bottom]

    def bprop(self, top_diff):
        # An index can occur more than once.
        np.add.at(self.blobs[0].diff, self.bottom, top_diff)


class SoftmaxWithLossLayer(Layer):
    def fprop(self, scores, labels):
        assert scores.ndim == 2 and labels.shape == scores.shape[:1]
        shifted = scores - scores.max(axis=1, keepdims=True)
        log_prob = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        self.prob = np.exp(log_prob)
        self.picked = np.arange(len(labels)), labels.astype(int)
        return -log_prob[self.picked].mean()

    def bprop(self, loss_weight=1.0):
        diff = self.prob.copy()
        diff[self.picked] -= 1
        return diff * loss_weight / len(diff)


class EuclideanLossLayer(Layer):
    """Half the squared distance, averaged over the batch."""

    def fprop(self, prediction, target):
        assert prediction.shape == target.shape
        self.residual = prediction - target
        return np.sum(self.residual**2) / (2 * len(prediction))

    def bprop(self):
        return self.residual / len(self.residual)


class SGDSolver:
    def __init__(self, blobs, base_lr=0.01, momentum=0.9, weight_decay=0.0):
        self.blobs = list(blobs)
        self.base_lr = base_lr
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.history = [np.zeros_like(blob.data) for blob in self.blobs]

    def apply_update(self):
        for blob, history in zip(self.blobs, self.history, strict=True):
            history *= self.momentum
            history += self.base_lr * (blob.diff + self.weight_decay * blob.data)
            blob.data -= history


class AdaGradSolver:
    def __init__(self, blobs, base_lr=0.01, delta=1e-8):
        self.blobs = list(blobs)
        self.base_lr = base_lr
        self.delta = delta
        self.history = [np.zeros_like(blob.data) for blob in self.blobs]

    def apply_update(self):
        for blob, history in zip(self.blobs, self.history, strict=True):
            history += blob.diff**2
            blob.data -= self.base_lr * blob.diff / (np.sqrt(history) + self.delta)
