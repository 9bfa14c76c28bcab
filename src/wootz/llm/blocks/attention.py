"""Causal attention with grouped queries, over a paged KV cache."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import wootz as wz
from wootz.core.arrays import Array
from wootz.llm.blocks.block import Block, Paged, Pass, State, StateKind
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.positions import QueryScale, Rope
from wootz.llm.blocks.tensors import Declaration, Ignored, Linear, Weights, matrix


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
    query_scale: QueryScale | None = None
    keys_are_values: bool = False  # one matrix gives both, before their norms and RoPE
    kv_from: int | None = None  # an earlier layer, whose cache it reads instead of keeping its own

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"needs a multiple of its {self.kv_heads} KV heads, got {self.heads} heads")

    @property
    def qkv(self) -> Linear:
        heads = {"q": self.heads}
        if self.kv_from is None:
            heads |= dict.fromkeys(["k"] if self.keys_are_values else ["k", "v"], self.kv_heads)
        return Linear("qkv", self.width, {role: count * self.head_dim for role, count in heads.items()}, self.biased)

    @property
    def o(self) -> Linear:
        return matrix("o", self.width, self.heads * self.head_dim, self.biased)

    def tensors(self) -> Iterator[Declaration]:
        yield from filter(None, (self.qkv, self.o, self.rope, self.query_scale))
        if self.q_norm:
            yield self.q_norm.weight
        if self.kv_from is not None:
            yield from map(Ignored, ("k", "v", "k_norm"))
        elif self.k_norm:
            yield self.k_norm.weight

    def state(self) -> Mapping[str, StateKind]:
        return dict.fromkeys(("keys", "values"), Paged(self.kv_heads, self.head_dim)) if self.kv_from is None else {}

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        heads = self._heads(self.qkv(x, weights, run.buffer("qkv", self.qkv.rows)))
        q = heads[:, : self.heads]
        if self.q_norm:
            self.q_norm(q, weights, out=q)
        if self.kv_from is None:
            self._rotate_and_cache(heads, weights, state, run)
        else:
            state = run.states[self.kv_from]
            if self.rope:
                self.rope.apply(q, weights, run)
        if self.query_scale:
            self.query_scale.apply(q, weights, run)

        batch, attended = run.batch, run.buffer("attended", self.o.columns)
        wz.paged_attention(
            q,
            state["keys"],
            state["values"],
            batch.page_table,
            batch.kv_lens,
            batch.q_lens,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            out=self._heads(attended),
        )
        return self.o(attended, weights, run.buffer("update", self.width))

    def _rotate_and_cache(self, heads: Array, weights: Weights, state: State, run: Pass) -> None:
        """Finish the keys and values among `heads`, and store them. One RoPE call turns queries and keys."""
        qk, v = heads[:, : self.heads + self.kv_heads], heads[:, -self.kv_heads :]
        k = qk[:, self.heads :]
        if self.keys_are_values:
            v = wz.copy(k, out=self._heads(run.buffer("values", self.kv_heads * self.head_dim)))
        if self.v_norm_eps is not None:
            wz.rms_norm(v, eps=self.v_norm_eps, out=v)
        if self.k_norm:
            self.k_norm(k, weights, out=k)
        if self.rope:
            self.rope.apply(qk, weights, run)
        wz.write_kv(k, v, state["keys"], state["values"], run.batch.slots)

    def _heads(self, rows: Array) -> Array:
        return rows.reshape(len(rows), rows.shape[1] // self.head_dim, self.head_dim)
