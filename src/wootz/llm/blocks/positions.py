"""How a token's position enters attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import float32
from wootz.llm.blocks.block import Pass
from wootz.llm.blocks.tensors import Weights


@dataclass(frozen=True)
class Rope:
    """Rotates the first `dim` channels of each head."""

    role: ClassVar[str] = "rope"
    dim: int
    scaling: Mapping[str, Any]  # as `rope_tables` takes it
    interleaved: bool = False

    def __post_init__(self) -> None:
        if self.dim % 2:
            raise ValueError(f"needs an even head size, got {self.dim}")
        try:
            self.tables(0)
        except (TypeError, ValueError) as error:
            raise ValueError(f"has RoPE settings that are not supported: {error}") from None

    @property
    def columns(self) -> int:
        return self.dim

    def tables(self, context: int) -> tuple[HostArray, ...]:
        return wz.rope_tables(self.dim, context, scaling=self.scaling)

    def apply(self, heads: Array, weights: Weights, run: Pass) -> None:
        cos, sin = weights[self.role]
        wz.rope(heads, cos, sin, run.batch.positions, interleaved=self.interleaved, out=heads)


@dataclass(frozen=True)
class QueryScale:
    """Multiplies queries by `1 + beta * log(1 + position // period)`, which keeps attention sharp in a long context."""

    role: ClassVar[str] = "query_scale"
    columns: ClassVar[int] = 1
    beta: float
    period: int

    def tables(self, context: int) -> tuple[HostArray, ...]:
        periods = np.arange(context)[:, None] // self.period
        return ((1 + self.beta * np.log1p(periods)).astype(float32),)

    def apply(self, queries: Array, weights: Weights, run: Pass) -> None:
        [table] = weights[self.role]
        scales = wz.embedding(table, run.batch.positions, out=run.buffer(self.role, 1, float32))
        wz.mul(queries, scales.reshape(run.tokens, 1, 1), out=queries)
