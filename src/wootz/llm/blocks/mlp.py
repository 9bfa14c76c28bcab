"""The gated feed-forward block."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import wootz as wz
from wootz.core.arrays import Array
from wootz.llm.blocks.block import Block, Pass, State
from wootz.llm.blocks.tensors import Declaration, Linear, Weights, matrix


@dataclass(frozen=True)
class Mlp(Block):
    """Computes `down(activation(gate(x), up(x)))`."""

    width: int
    inner_width: int
    activation: Callable[..., Array] = wz.silu_mul
    biased: frozenset[str] = frozenset()  # of "gate", "up" and "down"
    prefix: str = ""  # of its tensors' roles, such as "shared_" for the MLP among experts

    @property
    def gate_up(self) -> Linear:
        return Linear(
            f"{self.prefix}gate_up",
            self.width,
            {self.prefix + role: self.inner_width for role in ("gate", "up")},
            self.biased,
        )

    @property
    def down(self) -> Linear:
        return matrix(f"{self.prefix}down", self.width, self.inner_width, self.biased)

    def tensors(self) -> Iterable[Declaration]:
        return self.gate_up, self.down

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        inner = self.inner_width
        gate_up = self.gate_up(x, weights, run.buffer("gate_up", 2 * inner))
        gated = self.activation(gate_up[:, :inner], gate_up[:, inner:], out=run.buffer("gated", inner))
        return self.down(gated, weights, run.buffer("update", self.width))


@dataclass(frozen=True)
class UngatedMlp(Mlp):
    """Computes `down(activation(up(x)))`."""

    @property
    def gate_up(self) -> Linear:
        return matrix(f"{self.prefix}up", self.inner_width, self.width, self.biased)

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        up = self.gate_up(x, weights, run.buffer("gated", self.inner_width))
        return self.down(self.activation(up, out=up), weights, run.buffer("update", self.width))
