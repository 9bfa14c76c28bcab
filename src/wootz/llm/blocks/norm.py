"""RMSNorm with a weight."""

from typing import NamedTuple

import wootz as wz
from wootz.core.arrays import Array
from wootz.llm.blocks.tensors import Vector, Weights


class Norm(NamedTuple):
    role: str
    size: int
    eps: float
    offset: float = 0.0  # added to the weight

    @property
    def weight(self) -> Vector:
        return Vector(self.role, self.size)

    def __call__(self, x: Array, weights: Weights, out: Array) -> Array:
        return wz.rms_norm(x, weights[self.role], eps=self.eps, weight_offset=self.offset, out=out)

    def of_sum(self, update: Array, residual: Array, weights: Weights, out: Array) -> Array:
        """Add `update` to `residual` in place, and normalize the sum."""
        weight = weights[self.role]
        wz.add_rms_norm(update, residual, weight, eps=self.eps, weight_offset=self.offset, out=out, sum_out=residual)
        return out
