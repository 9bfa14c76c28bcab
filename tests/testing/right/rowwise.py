"""Right float32 kernels of norms, element-wise ops and softmax."""

import math

import numpy as np
import torch
from testing.right.steps import F, Steps, f32


class Rowwise(Steps):
    # Norms

    def normalize(self, x, eps):
        return x / np.sqrt(self.sum(x * x) / F(x.shape[-1]) + F(eps))

    def weigh(self, y, weight, offset, round_normed):
        y = y if round_normed is None else f32(self.round(y, round_normed))
        return y * (weight + F(offset))

    def rms_norm(self, x, weight=None, *, eps, axis, weight_offset, round_normed=None, out_dtype=None, out=None):
        y = self.normalize(np.moveaxis(f32(x), axis, -1), eps)
        y = y if weight is None else self.weigh(y, f32(weight), weight_offset, round_normed)
        return self.emit(np.moveaxis(y, -1, axis), out_dtype or x.dtype, out)

    def stream(self, x, residual):
        """What is normalized, and what is stored as the sum."""
        summed = self.round(f32(x) + f32(residual), residual.dtype)
        return summed, summed

    def add_rms_norm(
        self,
        x,
        residual,
        weight=None,
        *,
        eps,
        axis,
        weight_offset,
        round_normed=None,
        out_dtype=None,
        sum_out=None,
        out=None,
    ):
        source, summed = self.stream(x, residual)
        options = {"eps": eps, "axis": axis, "weight_offset": weight_offset, "round_normed": round_normed}
        normed = self.rms_norm(source, weight, **options, out_dtype=out_dtype or x.dtype, out=out)
        return normed, self.emit(summed, residual.dtype, sum_out)

    def standardize(self, x, eps):
        return self.normalize(x - self.sum(x) / F(x.shape[-1]), eps)

    def layer_norm(self, x, weight=None, bias=None, *, eps, out_dtype=None, out=None):
        y = self.standardize(f32(x), eps) * f32(1 if weight is None else weight) + f32(0 if bias is None else bias)
        return self.emit(y, out_dtype or x.dtype, out)

    # Element-wise

    def swish(self, x):
        return x / (1 + self.exp(-x))

    def phi(self, x, approximate):
        """The normal distribution function."""
        if approximate == "tanh":
            return (1 + np.tanh(F(math.sqrt(2 / math.pi)) * (x + F(0.044715) * x * x * x))) / 2
        return (1 + torch.erf(torch.tensor(x * F(0.5**0.5))).numpy()) / 2

    def cap(self, x, cap):
        return F(cap) * np.tanh(x / F(cap))

    def gate(self, activated, up):
        return activated * f32(up)

    def silu(self, x, *, out=None):
        return self.emit(self.swish(f32(x)), x.dtype, out)

    def gelu(self, x, *, approximate, out=None):
        return self.emit(f32(x) * self.phi(f32(x), approximate), x.dtype, out)

    def clamp(self, gate, up, limit):
        return np.minimum(gate, F(limit)), np.clip(up, -F(limit), F(limit))

    def silu_mul(self, gate, up, *, alpha, limit=None, up_offset, out=None):
        g, up = (f32(gate), up) if limit is None else self.clamp(f32(gate), f32(up), limit)
        activated = self.swish(g) if alpha == 1 else g / (1 + self.exp(-F(alpha) * g))
        return self.emit(self.gate(activated, f32(up) + F(up_offset) if up_offset else up), gate.dtype, out)

    def gelu_mul(self, gate, up, *, approximate, out=None):
        return self.emit(self.gate(f32(gate) * self.phi(f32(gate), approximate), up), gate.dtype, out)

    def softcap(self, x, cap, *, out=None):
        return self.emit(self.cap(f32(x), cap), x.dtype, out)

    def logistic(self, x):
        return 1 / (1 + self.exp(-x))

    def sigmoid(self, x, *, out=None):
        return self.emit(self.logistic(f32(x)), x.dtype, out)

    def sigmoid_mul(self, gate, up, *, out=None):
        return self.emit(self.gate(self.logistic(f32(gate)), up), up.dtype, out)

    def softplus(self, x, *, out=None):
        return self.emit(np.maximum(f32(x), 0) + np.log1p(self.exp(-np.abs(f32(x)))), x.dtype, out)

    def relu(self, x, *, squared, out=None):
        return self.emit(np.maximum(f32(x), 0) ** (2 if squared else 1), x.dtype, out)

    def add(self, a, b, *, out=None):
        return self.emit(f32(a) + f32(b), a.dtype, out)

    def mul(self, a, b, *, out=None):
        return self.emit(f32(a) * f32(b), a.dtype, out)

    def copy(self, x, *, out_dtype=None, out=None):
        if x.dtype.kind != "i":
            return self.emit(x, out_dtype or x.dtype, out)
        out = np.empty_like(x) if out is None else out
        out[...] = x
        return out

    def peak(self, x):
        return x.max(-1, keepdims=True)

    def probabilities(self, x):
        e = self.exp(x - self.peak(x))
        return e / self.sum(e)

    def log_probabilities(self, x):
        shifted = x - self.peak(x)
        return shifted - np.log(self.sum(self.exp(shifted)))

    def softmax(self, x, *, axis, out=None):
        return self.emit(self.probabilities(f32(x).swapaxes(axis, -1)).swapaxes(axis, -1), x.dtype, out)

    def log_softmax(self, x, *, axis, out=None):
        return self.emit(self.log_probabilities(f32(x).swapaxes(axis, -1)).swapaxes(axis, -1), x.dtype, out)
