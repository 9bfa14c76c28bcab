"""Three right float32 implementations of every op, which share no code with the reference.

They differ in the order of their sums and in their formulas. Each step is a method, so that a subclass can
get just that step wrong. `right` has the textbook form of each family.
"""

import math

import numpy as np
import torch
from testing.right.attention import Attention
from testing.right.products import Products
from testing.right.recurrent import Recurrent
from testing.right.rowwise import Rowwise
from testing.right.sampling import Sampling
from testing.right.steps import F, f32, is_quantized


class Plain(Rowwise, Products, Attention, Recurrent, Sampling):
    """Textbook formulas, with NumPy's pairwise sums and BLAS."""


class Sequential(Plain):
    """One accumulator from first term to last, the order with the most error, and reciprocals for divisions."""

    def sum(self, x):
        return np.cumsum(x, -1)[..., -1:]

    def dot(self, a, b):
        if len(a) * len(b) < a.shape[1]:
            return np.array([self.sum(row * b)[:, 0] for row in a], F).reshape(len(a), len(b))
        total = np.zeros((len(a), len(b)), F)
        for column, row in zip(a.T, np.ascontiguousarray(b.T), strict=True):
            total += column[:, None] * row
        return total

    def normalize(self, x, eps):
        return x * (1 / np.sqrt(self.sum(x * x) * F(1 / x.shape[-1]) + F(eps)))

    def swish(self, x):
        return x * (1 / (1 + self.exp(-x)))

    def cap(self, x, cap):
        return np.tanh(x * F(1 / cap)) * F(cap)

    def probabilities(self, x):
        e = self.exp(x - self.peak(x))
        return e * (1 / self.sum(e))

    def log_probabilities(self, x):
        return x - (self.peak(x) + np.log(self.sum(self.exp(x - self.peak(x)))))


class Tiled(Plain):
    """As on a GPU: lanes, blocks from the last to the first, exp2, an online softmax, and every allowance."""

    def sum(self, x):
        padded = np.concatenate([x, np.zeros((*x.shape[:-1], -x.shape[-1] % 16), F)], -1)
        lanes = np.cumsum(padded.reshape(*x.shape[:-1], padded.shape[-1] // 16, 16), -2)[..., -1, :]
        return lanes.sum(-1, keepdims=True)

    def dot(self, a, b):
        total = np.zeros((len(a), len(b)), F)
        for start in reversed(range(0, a.shape[1], 64)):
            total += a[:, start : start + 64] @ b[:, start : start + 64].T
        return total

    def exp(self, x):
        return np.exp2(x * F(1 / math.log(2)))

    def phi(self, x, approximate):
        if approximate == "none":
            return torch.erfc(torch.tensor(x * F(-(0.5**0.5)))).numpy() / 2
        return 1 / (1 + self.exp(x * (F(-1.5957691216) - F(0.0713548163) * x * x)))

    def to_codes(self, steps):
        return np.rint(steps)

    def to_int8(self, x, block=32):
        """What is left of x[M, K] after rounding it to 8 bits."""
        padded = np.pad(x, ((0, 0), (0, -x.shape[1] % block)))
        blocks = padded.reshape(len(x), padded.shape[1] // block, block)
        scale = np.abs(blocks).max(-1, keepdims=True) / F(127)
        codes = self.to_codes(blocks * np.where(scale == 0, 0, 1 / scale))
        return (codes * scale).reshape(padded.shape)[:, : x.shape[1]]

    def power_of_two(self, scale):
        return 2 ** np.ceil(np.log2(scale))

    def to_mxint8(self, x):
        padded = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).astype(float)
        blocks = padded.reshape(len(x), padded.shape[1] // 32, 32)
        scale = self.power_of_two(np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, 2.0**-126))
        return f32(np.clip(self.to_codes(blocks / scale), -127, 127) * scale).reshape(padded.shape)[:, : x.shape[1]]

    def operands(self, x, weight, activations):
        if not is_quantized(weight):
            return f32(x), self.matrix(weight)
        round_x = {"exact": f32, "int8": self.to_int8, "mxint8": self.to_mxint8}[activations]
        return round_x(f32(x)), f32(self.matrix(weight).astype(x.dtype))

    def rescale(self, old_peak, peak):
        return self.exp(old_peak - peak)

    def mix(self, scores, v, dtype):
        peak = np.full((len(scores), 1), np.finfo(F).min)
        total, y = np.zeros_like(peak), np.zeros((len(scores), v.shape[1]), F)
        for start in range(0, len(v), 32):
            block = scores[:, start : start + 32]
            old_peak, peak = peak, np.maximum(peak, block.max(-1, keepdims=True))
            p, shrink = self.exp(block - peak), self.rescale(old_peak, peak)
            total = total * shrink + p.sum(-1, keepdims=True)
            y = y * shrink + f32(p.astype(dtype)) @ v[start : start + 32]
        return y / total

    def pick(self, w, rng):
        return np.argmax(w / rng.exponential(size=len(w)))
