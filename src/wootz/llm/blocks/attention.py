"""Causal attention with grouped queries, over a paged KV cache."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32
from wootz.llm.blocks.block import Block, Paged, Pass, State, StateKind, scales_of
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.positions import QueryScale, Rope
from wootz.llm.blocks.tensors import Declaration, Ignored, Linear, Vector, Weights, matrix


@dataclass(frozen=True)
class Attention(Block):
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None
    scale: float | None = None  # of the scores; by default D ** -0.5
    softcap: float | None = None
    biased: frozenset[str] = frozenset()  # of "q", "k", "v" and "o"
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm_eps: float | None = None  # of a norm without a weight
    qk_norm_eps: float | None = None  # likewise
    # A sigmoid on the result, from a matrix of its own or from rows of q's matrix that follow each head's.
    gate: Literal["own", "in q"] | None = None
    has_sinks: bool = False  # a logit for each head, which joins its softmax
    query_scale: QueryScale | None = None
    keys_are_values: bool = False  # one matrix gives both, before their norms and RoPE
    kv_from: int | None = None  # an earlier layer with the same window, whose cache it reads instead of its own

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"needs a multiple of its {self.kv_heads} KV heads, got {self.heads} heads")

    @property
    def qkv(self) -> Linear:
        heads = {"attention_gate": self.heads} if self.gate == "own" else {}
        heads["q"] = 2 * self.heads if self.gate == "in q" else self.heads
        if self.kv_from is None:
            heads |= dict.fromkeys(["k"] if self.keys_are_values else ["k", "v"], self.kv_heads)
        return Linear("qkv", self.width, {role: count * self.head_dim for role, count in heads.items()}, self.biased)

    @property
    def o(self) -> Linear:
        return matrix("o", self.width, self.heads * self.head_dim, self.biased)

    def tensors(self) -> Iterator[Declaration]:
        yield from filter(None, (self.qkv, self.o, self.rope, self.query_scale))
        if self.has_sinks:
            yield Vector("sinks", self.heads)
        if self.q_norm:
            yield self.q_norm.weight
        if self.kv_from is not None:
            yield from map(Ignored, ("k", "v", "k_norm"))
        elif self.k_norm:
            yield self.k_norm.weight

    def state(self) -> Mapping[str, StateKind]:
        paged = Paged(self.kv_heads, self.head_dim, self.window)
        return dict.fromkeys(("keys", "values"), paged) if self.kv_from is None else {}

    def prepare_int8_cache(self, device: str) -> None:
        _hadamard(self.head_dim, device)

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        projected, gates = self._project(x, weights, run), self.o.columns if self.gate else 0
        state = state if self.kv_from is None else run.states[self.kv_from]
        cache = {"k_cache": state["keys"], "v_cache": state["values"]}
        cache |= {"k_scales": state.get(scales_of("keys")), "v_scales": state.get(scales_of("values"))}
        if self.kv_from is None:
            self._store(self._heads(projected[:, gates:]), weights, cache, run)
        projected = run.narrow(projected)
        q = self._heads(projected[:, gates:])[:, : self.heads]
        if not run.tokens:
            return run.buffer("update", self.width)
        if self.kv_from is not None:
            self._finish(q, weights, run)
        if self.query_scale:
            self.query_scale.apply(q, weights, run)

        batch, attended = run.batch, run.buffer("attended", self.o.columns)
        wz.paged_attention(
            q if cache["k_scales"] is None else self._mixed("queries", q, run),
            page_table=batch.placements[self.window].page_table,
            kv_lens=batch.kv_lens,
            q_lens=batch.q_lens,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=weights["sinks"] if self.has_sinks else None,
            out=self._heads(attended),
            **cache,
        )
        if self.gate:
            wz.sigmoid_mul(projected[:, :gates], attended, out=attended)
        return self.o(attended, weights, run.buffer("update", self.width))

    def _project(self, x: Array, weights: Weights, run: Pass) -> Array:
        """Give any gates, and then the queries, keys and values."""
        projected = self.qkv(x, weights, run.buffer("qkv", self.qkv.rows))
        if self.gate == "in q":
            both, shape = projected[:, : 2 * self.o.columns], (run.tokens, self.heads, 2, self.head_dim)
            pairs = wz.copy(both, out=run.buffer("queries and gates", both.shape[1])).reshape(shape)
            wz.copy(pairs[:, :, 1], out=self._heads(both[:, : self.o.columns]))
            wz.copy(pairs[:, :, 0], out=self._heads(both[:, self.o.columns :]))
        return projected

    def _store(self, heads: Array, weights: Weights, cache: dict[str, Any], run: Pass) -> None:
        """Finish the queries, keys and values among `heads`, and store the latter two."""
        qk, v = heads[:, : self.heads + self.kv_heads], heads[:, -self.kv_heads :]
        k = qk[:, self.heads :]
        if self.keys_are_values:
            v = wz.copy(k, out=self._heads(run.buffer("values", self.kv_heads * self.head_dim)))
        if self.v_norm_eps is not None:
            wz.rms_norm(v, eps=self.v_norm_eps, out=v)
        if self.k_norm:
            self.k_norm(k, weights, out=k)
        self._finish(qk, weights, run)
        k = k if cache["k_scales"] is None else self._mixed("keys", k, run)
        wz.write_kv(k, v, slots=run.batch.placements[self.window].slots, **cache)

    def _finish(self, heads: Array, weights: Weights, run: Pass) -> None:
        """Normalize the queries, and turn them and any keys after them in one RoPE call."""
        if self.qk_norm_eps is not None:
            wz.rms_norm(heads, eps=self.qk_norm_eps, out=heads)
        if self.q_norm:
            self.q_norm(heads[:, : self.heads], weights, out=heads[:, : self.heads])
        if self.rope:
            self.rope.apply(heads, weights, run)

    def _mixed(self, name: str, heads: Array, run: Pass) -> Array:
        """Spread each channel over all, or a key's few large ones would take most of the 8 bits. No score changes."""
        dtype = float32 if heads.device == "cpu" else None  # tensor cores take queries of 16 bits
        out = self._heads(run.buffer(f"mixed {name}", heads.shape[1] * self.head_dim, dtype))
        return wz.linear(heads, _hadamard(self.head_dim, heads.device), out=out)

    def _heads(self, rows: Array) -> Array:
        return rows.reshape(len(rows), rows.shape[1] // self.head_dim, self.head_dim)


@functools.cache
def _hadamard(size: int, device: str) -> wz.Weight:
    """Make an orthogonal matrix with Hadamard matrices along its diagonal, each as large as `size` allows."""
    matrix = np.ones((1, 1))
    while size % (2 * len(matrix)) == 0:
        matrix = np.kron([[1, 1], [1, -1]], matrix) * 0.5**0.5
    return wz.pack(wz.to_device(np.kron(np.eye(size // len(matrix)), matrix).astype(float32), device))
