"""How fast each head of a recurrent block forgets: a token multiplies its state by `exp(rate * step)`."""

from typing import NamedTuple

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import float32
from wootz.llm.blocks.block import Pass
from wootz.llm.blocks.tensors import Declaration, Floats, Vector, Weights


def _rate_from_logarithm(values: HostArray) -> HostArray:
    return -np.exp(values)


class Decay(NamedTuple):
    heads: int
    is_logarithm: bool  # a folder stores `log(-rate)`, and a GGUF file the rate itself

    def tensors(self) -> tuple[Declaration, ...]:
        rate = Floats("decay_rate", (self.heads,), _rate_from_logarithm if self.is_logarithm else None)
        return rate, Vector("step_bias", self.heads)

    def steps(self, projected: Array, weights: Weights, run: Pass) -> Array:
        """Give the float32 steps `[T, heads]`. The heads of `projected` may span several axes."""
        steps = run.buffer("steps", self.heads, float32)
        wz.add(projected, weights["step_bias"].reshape(projected.shape[1:]), out=steps.reshape(projected.shape))
        return wz.softplus(steps, out=steps)
