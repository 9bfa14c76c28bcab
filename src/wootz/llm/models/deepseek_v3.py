"""DeepSeek V3 and GLM-4.7-Flash: latent attention, with the same experts as GLM 4.5."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from wootz.core.arrays import HostArray
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.latent_attention import LatentAttention
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import FLOAT_TYPES, Tensor
from wootz.llm.models import config_json, glm4_moe
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import MAX_HEAD_DIM

_NAMES = NAMES | {
    "q_latent": Name("self_attn.q_a_proj.weight", "attn_q_a.weight"),
    "q_latent_norm": Name("self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight"),
    "q_up": Name("self_attn.q_b_proj.weight", "attn_q_b.weight"),
    "kv_latent": Name("self_attn.kv_a_proj_with_mqa.weight", "attn_kv_a_mqa.weight"),
    "kv_latent_norm": Name("self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight"),
    "k_up": Name("self_attn.k_b_proj.weight", "attn_k_b.weight"),
    "v_up": Name("self_attn.v_b_proj.weight", "attn_v_b.weight"),
}


def from_config(config: Settings) -> Architecture:
    sizes = config_json.sizes(config)._replace(head_dim=config.size("qk_rope_head_dim", 64, most=MAX_HEAD_DIM))
    rope = replace(config_json.rope(config, sizes), interleaved=config.get("rope_interleave", bool, True))
    ranks = config.size("q_lora_rank", 0, least=0) or None, config.size("kv_lora_rank", 512)
    dims = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    biased = frozenset(("q_latent", "kv_latent", "o") if config.get("attention_bias", bool, False) else ())
    attention = LatentAttention(sizes.width, sizes.heads, *ranks, *dims, rope, _sharpening(rope.scaling), biased)
    return glm4_moe.with_experts_of_config(config, sizes, attention)


def from_gguf(metadata: Metadata) -> Architecture:
    """Read a file. One older than llama.cpp's latent cache has a head's sizes in the usual keys, and `kv_b`."""
    metadata.skip_prediction_layers()
    suffix = "_mla" if "attention.key_length_mla" in metadata else ""
    qk_dim, v_dim = (metadata.size(f"attention.{part}_length{suffix}") for part in ("key", "value"))
    rope_dim = metadata.size("rope.dimension_count", most=min(qk_dim - 1, MAX_HEAD_DIM))
    sizes = metadata.overridden({"attention.key_length": rope_dim, "attention.value_length": rope_dim}).sizes()
    rope = metadata.rope(sizes, interleaved=True)
    if tenth := rope.scaling.get("mscale_all_dim"):  # the file has a tenth of it, and leaves out the equal `mscale`
        rope = replace(rope, scaling={**rope.scaling, **dict.fromkeys(("mscale", "mscale_all_dim"), 10 * tenth)})
    ranks = metadata.size("attention.q_lora_rank", 0, least=0) or None, metadata.size("attention.kv_lora_rank")
    attention = LatentAttention(
        sizes.width, sizes.heads, *ranks, qk_dim - rope_dim, v_dim, rope, _sharpening(rope.scaling)
    )
    for layer in range(0 if suffix else sizes.layers):
        _split(metadata.tensors, f"blk.{layer}.attn_{{}}_b.weight", attention)
    return glm4_moe.with_experts_of_gguf(metadata, sizes, attention)


def _sharpening(scaling: Mapping[str, Any]) -> float:
    if scaling.get("rope_type", scaling.get("type", "default")) == "default":
        return 1.0
    return (1 + 0.1 * scaling.get("mscale_all_dim", 0) * math.log(max(scaling.get("factor", 1), 1))) ** 2


def _as_declared(architecture: Architecture, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    stored = glm4_moe.without_prediction_layers(architecture, stored)
    for number, layer in enumerate(architecture.layers):
        attention = layer.branches[0].block
        assert isinstance(attention, LatentAttention)
        _split(stored, f"model.layers.{number}.self_attn.{{}}_b_proj.weight", attention)
    return stored


def _split(stored: dict[str, Tensor], pattern: str, attention: LatentAttention) -> None:
    """Put a stack for the keys and one for the values in the place of the matrix that makes both for each head."""
    heads, plain, rank = attention.heads, attention.plain_dim, attention.kv_rank
    if (both := stored.pop(pattern.format("kv"), None)) is None:
        raise ValueError(f"has no tensor {pattern.format('kv')}")
    if both.shape != (shape := (heads * (plain + attention.v_dim), rank)):
        raise ValueError(f"tensor {both.name} needs shape {shape} to match the config, got {both.shape}")

    def read(rows: slice) -> HostArray:
        return both.values().reshape(heads, -1, rank)[:, rows]

    kind = both.type if both.type in FLOAT_TYPES else "F32"
    keys = Tensor(both.name, kind, (heads, plain, rank), partial(read, slice(plain)))
    values = Tensor(both.name, kind, (heads, attention.v_dim, rank), partial(read, slice(plain, None)))
    stored |= {pattern.format("k"): keys.transposed(), pattern.format("v"): values}


DEEPSEEK_V3 = Family(
    "deepseek_v3",
    ("DeepseekV3ForCausalLM",),
    from_config,
    "deepseek2",
    from_gguf,
    defaults={"max_position_embeddings": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"first_k_dense_replace": 3, "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
    names=_NAMES,
    adapt=_as_declared,
)
GLM4_MOE_LITE = Family(
    "glm4_moe_lite",
    ("Glm4MoeLiteForCausalLM",),
    from_config,
    defaults={"max_position_embeddings": 202752, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "moe_intermediate_size": 1536, "routed_scaling_factor": 1.8}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1},
    names=_NAMES,
    adapt=_as_declared,
)
