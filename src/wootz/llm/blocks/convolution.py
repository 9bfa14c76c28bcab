"""The short causal convolution that recurrent blocks begin with, and LFM2's block, which is little else."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import wootz as wz
from wootz.core.arrays import Array
from wootz.llm.blocks.block import Block, Pass, Recurrent, State, StateKind
from wootz.llm.blocks.tensors import Declaration, Floats, Linear, Vector, Weights, matrix


class Convolution(NamedTuple):
    channels: int
    taps: int
    has_bias: bool = False
    activation: str | None = "silu"

    def tensors(self) -> Iterator[Declaration]:
        yield Floats("conv", (self.channels, self.taps))
        if self.has_bias:
            yield Vector("conv_bias", self.channels)

    def state(self) -> dict[str, StateKind]:
        return {"conv": Recurrent((self.taps - 1, self.channels))}

    def apply(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        """Convolve `x[T, channels]` in place."""
        arrays, batch = (x, weights["conv"], state["conv"], weights.get("conv_bias")), run.batch
        return wz.causal_conv1d(*arrays, q_lens=batch.q_lens, slots=batch.sequences, activation=self.activation, out=x)


@dataclass(frozen=True)
class GatedConvolution(Block):
    """Computes `out(after * convolution(before * x))`, where one product gives both gates and x."""

    width: int
    taps: int
    has_bias: bool = False

    @property
    def convolution(self) -> Convolution:
        return Convolution(self.width, self.taps, self.has_bias, activation=None)

    def _matrix(self, role: str, rows: int) -> Linear:
        return matrix(role, rows, self.width, frozenset([role] if self.has_bias else []))

    def tensors(self) -> Iterator[Declaration]:
        yield from (self._matrix("mixer_in", 3 * self.width), self._matrix("mixer_out", self.width))
        yield from self.convolution.tensors()

    def state(self) -> Mapping[str, StateKind]:
        return self.convolution.state()

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        width = self.width
        projected = self._matrix("mixer_in", 3 * width)(x, weights, run.buffer("mixer in", 3 * width))
        before, after, x = (projected[:, start : start + width] for start in range(0, 3 * width, width))
        y = self.convolution.apply(wz.mul(before, x, out=run.buffer("mixed", width)), weights, state, run)
        return self._matrix("mixer_out", width)(wz.mul(y, after, out=y), weights, run.buffer("update", width))
