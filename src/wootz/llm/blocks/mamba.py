"""Mamba-2: a convolution, a state-space scan, a gate, and then a norm in groups."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import wootz as wz
from wootz.core.arrays import Array
from wootz.llm.blocks.block import Block, Pass, Recurrent, State, StateKind
from wootz.llm.blocks.convolution import Convolution
from wootz.llm.blocks.decay import Decay
from wootz.llm.blocks.tensors import Declaration, Floats, Linear, Weights, matrix


@dataclass(frozen=True)
class Mamba(Block):
    width: int
    inner_width: int
    decay: Decay  # which counts the heads
    groups: int
    state_size: int
    taps: int
    norm_eps: float
    has_conv_bias: bool = True
    biased: frozenset[str] = frozenset()  # of "mixer_in" and "mixer_out"

    def __post_init__(self) -> None:
        if self.inner_width % (heads := self.decay.heads):
            raise ValueError(f"needs an inner width that its {heads} Mamba heads divide, got {self.inner_width}")
        if heads % self.groups:
            raise ValueError(f"needs a multiple of its {self.groups} Mamba groups, got {heads} heads")

    @property
    def convolution(self) -> Convolution:
        return Convolution(self.inner_width + 2 * self.groups * self.state_size, self.taps, self.has_conv_bias)

    @property
    def into(self) -> Linear:
        rows = self.inner_width + self.convolution.channels + self.decay.heads
        return matrix("mixer_in", rows, self.width, self.biased)

    @property
    def out(self) -> Linear:
        return matrix("mixer_out", self.width, self.inner_width, self.biased)

    def tensors(self) -> Iterator[Declaration]:
        yield from (self.into, self.out, *self.convolution.tensors(), *self.decay.tensors())
        yield Floats("skip", (self.decay.heads,))
        yield Floats("mixer_norm", (self.groups, self.inner_width // self.groups))

    def state(self) -> Mapping[str, StateKind]:
        heads = self.decay.heads
        return self.convolution.state() | {"scan": Recurrent((heads, self.inner_width // heads, self.state_size))}

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        inner, heads, tokens = self.inner_width, self.decay.heads, run.tokens
        projected = self.into(x, weights, run.buffer("mixer in", self.into.rows))
        convolved = self.convolution.apply(projected[:, inner:-heads], weights, state, run)
        shared = convolved[:, inner:].reshape(tokens, 2, self.groups, self.state_size)
        y, by_head = run.buffer("mixed", inner), (tokens, heads, inner // heads)
        wz.ssm_scan(
            convolved[:, :inner].reshape(by_head),
            self.decay.steps(projected[:, -heads:], weights, run),
            weights["decay_rate"],
            shared[:, 0],
            shared[:, 1],
            state["scan"],
            weights["skip"],
            q_lens=run.batch.q_lens,
            slots=run.batch.sequences,
            out=y.reshape(by_head),
        )
        wz.silu_mul(projected[:, :inner], y, out=y)
        grouped, norm = y.reshape(tokens, self.groups, inner // self.groups), weights["mixer_norm"]
        if self.groups == 1:
            wz.rms_norm(y, norm[0], eps=self.norm_eps, out=y)
        else:
            wz.mul(wz.rms_norm(grouped, eps=self.norm_eps, out=grouped), norm, out=grouped)
        return self.out(y, weights, run.buffer("update", self.width))
