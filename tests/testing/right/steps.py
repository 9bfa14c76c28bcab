"""The steps that the right kernels of all families share."""

import numpy as np

import wootz as wz

F = np.float32


def f32(array):
    return np.asarray(array, F)


def is_quantized(weight):
    return isinstance(weight, wz.Weight) and "float" not in weight.format


class Steps:
    def sum(self, x):
        return x.sum(-1, keepdims=True)

    def dot(self, a, b):
        """a[M, K] @ b[N, K].T"""
        return a @ b.T

    def exp(self, x):
        return np.exp(x)

    def round(self, y, dtype):
        return f32(y).astype(dtype)

    def emit(self, y, dtype, out):
        if out is None:
            return self.round(y, dtype)
        out[...] = self.round(y, out.dtype)
        return out
