"""Gated DeltaNet: a convolution, the delta rule, a norm of each head, and then a gate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32
from wootz.llm.blocks.block import Block, Pass, Recurrent, State, StateKind
from wootz.llm.blocks.convolution import Convolution
from wootz.llm.blocks.decay import Decay
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.tensors import Declaration, Linear, Weights, matrix


@dataclass(frozen=True)
class DeltaNet(Block):
    """Files order its rows in several ways. It follows each, since a quantized matrix cannot be reordered."""

    width: int
    key_heads: int
    key_dim: int
    value_dim: int
    decay: Decay  # which counts the value heads
    taps: int
    norm_eps: float
    tiled: bool = False  # value head h reads key head `h % key_heads`, instead of a run of them sharing one
    qkvz_by_key_head: bool = False  # each key head's q, k, v and z lie together
    gates_by_key_head: bool = False  # and likewise its beta and step

    def __post_init__(self) -> None:
        if (heads := self.decay.heads) % self.key_heads:
            raise ValueError(f"needs a multiple of its {self.key_heads} linear key heads, got {heads} value heads")

    @property
    def convolution(self) -> Convolution:
        return Convolution(2 * self.key_heads * self.key_dim + self.out.columns, self.taps)

    @property
    def qkvz(self) -> Linear:
        return Linear("mixer_in", self.width, {"mixer_qkv": self.convolution.channels, "mixer_z": self.out.columns})

    @property
    def gates(self) -> Linear:
        return Linear("mixer_gates", self.width, dict.fromkeys(("mixer_beta", "mixer_step"), self.decay.heads))

    @property
    def norm(self) -> Norm:
        return Norm("mixer_norm", self.value_dim, self.norm_eps)

    @property
    def out(self) -> Linear:
        return matrix("mixer_out", self.width, self.decay.heads * self.value_dim)

    def tensors(self) -> Iterator[Declaration]:
        yield from (self.qkvz, self.gates, self.out, self.norm.weight)
        yield from (*self.convolution.tensors(), *self.decay.tensors())

    def state(self) -> Mapping[str, StateKind]:
        return self.convolution.state() | {"delta": Recurrent((self.decay.heads, self.key_dim, self.value_dim))}

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        heads, keys, channels = self.decay.heads, 2 * self.key_heads * self.key_dim, self.convolution.channels
        projected, (g, beta) = self._projected(x, weights, run), self._gates(x, weights, run)
        convolved = self.convolution.apply(projected[:, :channels], weights, state, run)
        qk = convolved[:, :keys].reshape(run.tokens, 2, self.key_heads, self.key_dim)
        v, mixed = convolved[:, keys:].reshape(run.tokens, heads, self.value_dim), run.buffer("mixed", self.out.columns)
        y, count = mixed.reshape(v.shape), self.key_heads if self.tiled else heads
        for own in (np.s_[:, first : first + count] for first in range(0, heads, count)):
            arrays = qk[:, 0], qk[:, 1], v[own], g[own], beta[own], state["delta"][own]
            wz.gated_delta_rule(*arrays, q_lens=run.batch.q_lens, slots=run.batch.sequences, out=y[own])
        self.norm(y, weights, out=y)
        wz.silu_mul(projected[:, channels:], mixed, out=mixed)
        return self.out(mixed, weights, run.buffer("update", self.width))

    def _projected(self, x: Array, weights: Weights, run: Pass) -> Array:
        """Give all of q, then of k, v and z."""
        projected = self.qkvz(x, weights, run.buffer("mixer in", self.qkvz.rows))
        if not self.qkvz_by_key_head:
            return projected
        heads, values, start = self.key_heads, self.out.columns // self.key_heads, 0
        stored, ordered = projected.reshape(run.tokens, heads, -1), run.buffer("mixer in, ordered", self.qkvz.rows)
        for size in (self.key_dim, self.key_dim, values, values):
            part = ordered[:, heads * start : heads * (start + size)].reshape(run.tokens, heads, size)
            wz.copy(stored[:, :, start : start + size], out=part)
            start += size
        return ordered

    def _gates(self, x: Array, weights: Weights, run: Pass) -> tuple[Array, Array]:
        """Give g and beta."""
        heads, runs = self.decay.heads, self.key_heads if self.gates_by_key_head else 1
        both = self.gates(x, weights, run.buffer("mixer gates", 2 * heads, float32))
        both, beta = both.reshape(run.tokens, runs, 2, heads // runs), run.buffer("beta", heads, float32)
        wz.sigmoid(both[:, :, 0], out=beta.reshape(run.tokens, runs, heads // runs))
        steps = self.decay.steps(both[:, :, 1], weights, run)
        return wz.mul(steps, weights["decay_rate"], out=steps), beta
