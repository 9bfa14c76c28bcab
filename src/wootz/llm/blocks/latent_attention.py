"""DeepSeek's attention, which caches one short latent vector for each token, in place of all heads' keys and values.

A head's keys and values are products of that latent. So its query is multiplied by the keys' matrix instead, attends to
the latents as one KV head, and the result is multiplied by the values' matrix. Each head is an expert of those two.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.core.errors import UnsupportedError
from wootz.llm.blocks.block import Block, Paged, Pass, State, StateKind
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.positions import Rope
from wootz.llm.blocks.tensors import Declaration, ExpertLinear, Linear, Weights, matrix

_NORM_EPS = 1e-6  # whatever the model's other norms have


@dataclass(frozen=True)
class LatentAttention(Block):
    width: int
    heads: int
    q_rank: int | None  # if set, the queries are made from a latent too
    kv_rank: int
    plain_dim: (
        int  # a head's channels without RoPE. The rotated ones of the keys are shared, and cached with the latent.
    )
    v_dim: int
    rope: Rope
    sharpening: float = 1.0  # of the scores
    biased: frozenset[str] = frozenset()  # of "q_latent", "kv_latent" and "o"

    @property
    def q_rows(self) -> int:
        return self.heads * (self.plain_dim + self.rope.dim)

    @property
    def latents(self) -> Linear:
        queries = {"q_latent": self.q_rank} if self.q_rank else {"q": self.q_rows}
        return Linear("latents", self.width, queries | {"kv_latent": self.kv_rank + self.rope.dim}, self.biased)

    @property
    def k_up(self) -> ExpertLinear:
        return ExpertLinear("k_up", self.heads, self.heads, self.plain_dim, {"k_up": self.kv_rank})

    @property
    def v_up(self) -> ExpertLinear:
        return ExpertLinear("v_up", self.heads, self.heads, self.kv_rank, {"v_up": self.v_dim})

    @property
    def o(self) -> Linear:
        return matrix("o", self.width, self.heads * self.v_dim, self.biased)

    @property
    def kv_norm(self) -> Norm:
        return Norm("kv_latent_norm", self.kv_rank, _NORM_EPS)

    def _q_steps(self, rank: int) -> tuple[Norm, Linear]:
        return Norm("q_latent_norm", rank, _NORM_EPS), matrix("q_up", self.q_rows, rank)

    def tensors(self) -> Iterator[Declaration]:
        yield from (self.latents, self.kv_norm.weight, self.k_up, self.v_up, self.o, self.rope)
        if self.q_rank:
            norm, q_up = self._q_steps(self.q_rank)
            yield from (norm.weight, q_up)

    def state(self) -> Mapping[str, StateKind]:
        return {"latents": Paged(1, self.kv_rank + self.rope.dim)}

    def prepare_int8_cache(self, device: str) -> None:
        raise UnsupportedError("has latent attention, which needs a kv_dtype of floats, got int8")

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        cache, rank, plain = state["latents"], self.kv_rank, self.plain_dim
        projected = self.latents(x, weights, run.buffer("latents", self.latents.rows))
        self._store(projected[:, None, -cache.shape[-1] :], weights, cache, run)
        q = run.narrow(projected)[:, : -cache.shape[-1]]
        if not run.tokens:
            return run.buffer("update", self.width)
        if self.q_rank:
            norm, q_up = self._q_steps(self.q_rank)
            q = q_up(norm(q, weights, out=q), weights, run.buffer("q", self.q_rows))

        def by_head(name: str, width: int) -> Array:
            return run.buffer(name, self.heads * width).reshape(run.tokens, self.heads, width)

        q, queries = q.reshape(run.tokens, self.heads, -1), by_head("queries", cache.shape[-1])
        heads, batch = np.broadcast_to(_numbers(self.heads), (run.tokens, self.heads)), run.batch
        self.k_up(q[..., :plain], heads, weights, queries[..., :rank])
        self.rope.apply(wz.copy(q[..., plain:], out=queries[..., rank:]), weights, run)
        attended = wz.paged_attention(
            queries,
            cache,
            cache[..., :rank],
            batch.placements[None].page_table,
            batch.kv_lens,
            batch.q_lens,
            scale=self.sharpening * (plain + self.rope.dim) ** -0.5,
            out=by_head("attended", rank),
        )
        values = self.v_up(attended, heads, weights, by_head("values", self.v_dim))
        return self.o(values.reshape(run.tokens, -1), weights, run.buffer("update", self.width))

    def _store(self, latents: Array, weights: Weights, cache: Array, run: Pass) -> None:
        """Finish the latents and the rotated keys after them, and store both side by side."""
        rank, slots = self.kv_rank, run.batch.placements[None].slots
        self.kv_norm(latents[..., :rank], weights, out=latents[..., :rank])
        self.rope.apply(latents[..., rank:], weights, run)
        wz.write_kv(latents[..., :rank], latents[..., rank:], cache[..., :rank], cache[..., rank:], slots)


@functools.cache
def _numbers(count: int) -> HostArray:
    return np.arange(count, dtype=np.int32)
