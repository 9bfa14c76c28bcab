"""Some layers of Qwen3-30B-A3B's shape, as a GGUF file of random blocks in the types that Q4_K_M gives each tensor."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import float16, float32
from wootz.ops.formats import ggml

NAME = "Qwen3-30B-A3B-3-random-layers"
_WIDTH, _INNER, _EXPERTS, _CHOSEN, _HEADS, _KV_HEADS, _HEAD_DIM = 2048, 768, 128, 8, 32, 4, 128
_VOCABULARY_PER_LAYER = 3168  # the model has 151936 tokens and 48 layers, so the head keeps its share of the work
_STEP = 2.0**-14  # the scale of a block, with which a weight is about 0.015 in Q4_K
# Where the float16 fields lie in a block, as a multiple of the scale. Q4_K's min centres the values.
_HALVES = {"Q4_K": {0: 1, 1: 7.5}, "Q6_K": {104: 0.25}}


def writer_of(path: Path, layers: int = 3) -> Any:
    """Returns a `gguf.GGUFWriter` that has been given the whole model."""
    import gguf

    writer, rng = gguf.GGUFWriter(path, "qwen3moe"), np.random.default_rng(0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary := layers * _VOCABULARY_PER_LAYER)
    writer.add_context_length(4096)
    writer.add_block_count(layers)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_CHOSEN * _INNER)
    writer.add_expert_feed_forward_length(_INNER)
    writer.add_expert_count(_EXPERTS)
    writer.add_expert_used_count(_CHOSEN)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_key_length(_HEAD_DIM)
    writer.add_value_length(_HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)

    @functools.cache  # the layers share their bytes until they are written
    def blocks(role: str, type: str, shape: tuple[int, ...], step: float) -> HostArray:
        kind = ggml.TYPES[type]
        halves = rng.integers(2**16, size=(math.prod(shape) // kind.scheme.span, kind.size // 2), dtype=np.uint16)
        scales = rng.choice([-step, step], len(halves))
        for place, multiple in _HALVES[type].items():
            halves.view(float16)[:, place] = scales * multiple
        return halves.view(np.uint8).reshape(*shape[:-1], -1)

    def add(prefix: str, role: str, type: str, *shape: int, step: float = _STEP) -> None:
        data = blocks(role, type, shape, step)
        writer.add_tensor(f"{prefix}{role}.weight", data, raw_dtype=gguf.GGMLQuantizationType[type])

    # A large embedding keeps the tokens apart in every layer, so that they spread over all experts.
    add("", "token_embd", "Q4_K", vocabulary, _WIDTH, step=128 * _STEP)
    add("", "output", "Q6_K", vocabulary, _WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(_WIDTH, float32))
    for layer in range(layers):
        prefix, finer = f"blk.{layer}.", "Q6_K" if layer % 2 else "Q4_K"
        for role, size in {"attn": _WIDTH, "ffn": _WIDTH, "attn_q": _HEAD_DIM, "attn_k": _HEAD_DIM}.items():
            writer.add_tensor(f"{prefix}{role}_norm.weight", np.ones(size, float32))
        writer.add_tensor(f"{prefix}ffn_gate_inp.weight", 0.02 * rng.standard_normal((_EXPERTS, _WIDTH), np.float32))
        add(prefix, "attn_q", "Q4_K", _HEADS * _HEAD_DIM, _WIDTH)
        add(prefix, "attn_k", "Q4_K", _KV_HEADS * _HEAD_DIM, _WIDTH)
        add(prefix, "attn_v", finer, _KV_HEADS * _HEAD_DIM, _WIDTH)
        add(prefix, "attn_output", "Q4_K", _WIDTH, _HEADS * _HEAD_DIM)
        add(prefix, "ffn_gate_exps", "Q4_K", _EXPERTS, _INNER, _WIDTH)
        add(prefix, "ffn_up_exps", "Q4_K", _EXPERTS, _INNER, _WIDTH)
        add(prefix, "ffn_down_exps", finer, _EXPERTS, _WIDTH, _INNER)
    return writer
