"""The decoder of every family, in public ops.

T tokens, of width C; Hq query heads and Hkv key and value heads, of size D; an MLP of width F.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import DType, float32
from wootz.core.memory import require_memory
from wootz.llm.cache import Batch, KVCache
from wootz.llm.checkpoint import Config
from wootz.llm.weights import Projection, Weights


class Buffers(NamedTuple):
    """What a pass writes. Every layer reuses them."""

    residual: Array  # [T, C], always float32: the sums of many layers outgrow 16 bits
    normed: Array  # [T, C]
    qkv: Array  # [T, (Hq + 2 Hkv) D]
    attended: Array  # [T, Hq D]
    gate_up: Array  # [T, 2 F]
    gated: Array  # [T, F]
    update: Array  # [T, C]

    def first(self, tokens: int) -> "Buffers":
        return Buffers(*(buffer[:tokens] for buffer in self))


class Decoder:
    """Holds only what never changes, so any number of threads can share one."""

    def __init__(self, config: Config, weights: Weights, dtype: DType, kv_dtype: DType, device: str) -> None:
        self.config, self.weights = config, weights
        self.dtype, self.kv_dtype, self.device = dtype, kv_dtype, device
        self.tables = self.local_tables = [wz.to_device(table, device) for table in _rope_tables(config)]
        if config.local_rope:
            local = replace(config, rope=config.local_rope, rope_divisors=None)
            self.local_tables = [wz.to_device(table, device) for table in _rope_tables(local)]

    def buffers(self, tokens: int) -> Buffers:
        c = self.config
        qkv, attended = (c.heads + 2 * c.kv_heads) * c.head_dim, c.heads * c.head_dim
        widths = (c.width, qkv, attended, 2 * c.mlp_width, c.mlp_width, c.width)
        residual = wz.zeros((tokens, c.width), float32, self.device)
        return Buffers(residual, *(wz.zeros((tokens, width), self.dtype, self.device) for width in widths))

    def forward(
        self, batch: Batch, cache: KVCache, buffers: Buffers, logits: Array, wanted: list[int] | None = None
    ) -> None:
        """Add a batch to the cache, and write `logits[W, vocab]` of its `wanted` tokens, by default all."""
        c, w, tokens = self.config, self.weights, len(batch.ids)
        residual, normed, qkv, attended, gate_up, gated, update = buffers.first(tokens)
        heads = qkv.reshape(tokens, c.heads + 2 * c.kv_heads, c.head_dim)
        qk, v = heads[:, : -c.kv_heads], heads[:, -c.kv_heads :]  # [T, Hq + Hkv, D], [T, Hkv, D]
        q, k = qk[:, : c.heads], qk[:, c.heads :]  # [T, Hq, D], [T, Hkv, D]
        attended_heads = attended.reshape(q.shape)
        # Adding to the residual is fused with the norm that follows, which belongs to the next layer.
        next_norms = [layer.attention_norm for layer in w.layers[1:]] + [w.final_norm]

        norm: dict[str, Any] = {"eps": c.norm_eps, "weight_offset": c.norm_offset}
        attention: dict[str, Any] = {"scale": c.attention_scale, "softcap": c.attention_cap, "out": attended_heads}
        activation = wz.gelu_mul if c.is_gemma else wz.silu_mul

        def add_and_norm(post_norm: Array, next_norm: Array) -> None:
            if post_norm is not None:
                wz.rms_norm(update, post_norm, **norm, out=update)
            wz.add_rms_norm(update, residual, next_norm, **norm, out=normed, sum_out=residual)

        wz.embedding(w.embedding, batch.ids, out=residual)
        if c.is_gemma:
            wz.mul(residual, c.width**0.5, out=residual)
        wz.rms_norm(residual, w.layers[0].attention_norm, **norm, out=normed)
        for layer, caches, window, next_norm in zip(w.layers, cache.layers, c.windows, next_norms, strict=True):
            _project(normed, layer.qkv, layer.qkv_bias, out=qkv)
            if c.qk_norm:
                wz.rms_norm(q, layer.q_norm, **norm, out=q)
                wz.rms_norm(k, layer.k_norm, **norm, out=k)
            cos, sin = self.local_tables if window else self.tables
            wz.rope(qk, cos, sin, batch.positions, interleaved=c.rope_interleaved, out=qk)
            wz.write_kv(k, v, *caches, batch.slots)
            wz.paged_attention(q, *caches, batch.page_table, batch.kv_lens, batch.q_lens, window=window, **attention)
            if layer is w.layers[-1] and wanted is not None:
                # No token looks at another from here on, so only the wanted go on: T becomes W.
                attended, residual = wz.embedding(attended, wanted), wz.embedding(residual, wanted)
                _, normed, _, _, gate_up, gated, update = buffers.first(len(wanted))
            _project(attended, layer.o, layer.o_bias, out=update)
            add_and_norm(layer.post_attention_norm, layer.mlp_norm)

            _project(normed, layer.gate_up, layer.gate_up_bias, out=gate_up)
            activation(gate_up[:, : c.mlp_width], gate_up[:, c.mlp_width :], out=gated)
            _project(gated, layer.down, layer.down_bias, out=update)
            add_and_norm(layer.post_mlp_norm, next_norm)
        _project(normed, w.head, None, out=logits)
        if c.logit_cap:
            wz.softcap(logits, c.logit_cap, out=logits)


def _project(x: Array, projection: Projection, bias: Array, out: Array) -> None:
    start = 0
    for weight in projection:
        own = np.s_[start : start + weight.shape[0]]
        # With a float weight, "int8" is exact too.
        wz.linear(x, weight, None if bias is None else bias[own], activations="int8", out=out[:, own])
        start = own.stop


def _rope_tables(config: Config) -> tuple[HostArray, HostArray]:
    # An angle takes 24 bytes at the peak, with its temporaries in float64.
    what = f"RoPE for a context of {config.max_context} tokens (max_context shortens it)"
    require_memory(what, 24 * config.max_context * config.head_dim // 2)
    if config.rope_divisors is None:
        return wz.rope_tables(config.head_dim, config.max_context, scaling=config.rope)
    frequencies = config.rope["rope_theta"] ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = np.outer(np.arange(config.max_context), frequencies / config.rope_divisors)
    return np.cos(angles).astype(float32), np.sin(angles).astype(float32)
