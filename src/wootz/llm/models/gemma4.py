"""Gemma 4: Gemma 3 with larger heads in the full layers, a norm on v, and a scalar per layer.

By size, K also serves as V, the later layers read earlier ones' caches, each layer has an embedding of its own, and
experts run beside the MLP.
"""

from dataclasses import replace
from typing import Any

import wootz as wz
from wootz.llm.blocks.architecture import Architecture, Branch, Layer
from wootz.llm.blocks.attention import Attention
from wootz.llm.blocks.experts import Experts, Router
from wootz.llm.blocks.experts_beside_mlp import ExpertsBesideMlp
from wootz.llm.blocks.per_layer_input import PerLayerEmbedding, PerLayerInput
from wootz.llm.blocks.positions import Rope
from wootz.llm.blocks.tensors import Vector
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, gemma2
from wootz.llm.models.family import Family, Name, Wrapper
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes, all_but_each

_NAMES = gemma2.GEMMA_NAMES | {
    "scalar": Name("layer_scalar", "layer_output_scale.weight"),
    "input_gate": Name("per_layer_input_gate.weight", "inp_gate.weight"),
    "input_up": Name("per_layer_projection.weight", "proj.weight"),
    "post_input_norm": Name("post_per_layer_input_norm.weight", "post_norm.weight"),
    "per_layer_embedding": Name("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight"),
    "per_layer_projection": Name("model.per_layer_model_projection.weight", "per_layer_model_proj.weight"),
    "per_layer_norm": Name("model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight"),
    "router": Name("router.proj.weight", "ffn_gate_inp.weight"),
    "router_norm": Name("router.scale", "ffn_gate_inp.scale"),
    "expert_scales": Name("router.per_expert_scale", "ffn_down_exps.scale"),
    "experts_gate_up": Name("experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    "experts_down": Name("experts.down_proj", ""),
    **{f"expert_{part}": Name("", f"ffn_{part}_exps.weight") for part in ("gate", "up", "down")},
    "mlp_result_norm": Name("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
    "experts_norm": Name("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
    "experts_result_norm": Name("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
}
_ROPES = {
    config_json.SLIDING: {"rope_theta": 1e4},
    config_json.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def from_config(config: Settings) -> Architecture:
    config.allow("use_bidirectional_attention", False, "vision")  # the latter holds only within an image
    config.allow("rope_scaling")
    usual, (full, sliding) = gemma2.config_sizes(config), config_json.rope_settings_by_kind(config)
    windows = config_json.windows(config, config_json.window(config), all_but_each(6, usual.layers))
    windows[-1] = None  # whatever the config says
    shared = config.size("num_kv_shared_layers", 0, least=0, most=usual.layers - 1)
    k_eq_v, biased = config.get("attention_k_eq_v", bool, False), config_json.biased(config, "attention_bias")
    layers = []
    for number, (window, changes) in enumerate(zip(windows, _layer_changes(config, windows), strict=True)):
        sizes = config_json.sizes(config.overridden(changes))
        if number >= usual.layers - shared and config.get("use_double_wide_mlp", bool, False):
            sizes = sizes._replace(mlp_width=2 * sizes.mlp_width)
        rope = config_json.rope(config, sizes, sliding if window else full)
        layers.append((sizes, _attention(sizes, rope, window, keys_are_values=k_eq_v and not window, biased=biased)))
    if input_size := config.size("hidden_size_per_layer_input", least=0):
        config.allow("vocab_size_per_layer_input", usual.vocab_size)
    experts = None
    if config.get("enable_moe_block", bool, False):
        router = Router(usual.width, config.size("num_experts"), config.size("top_k_experts"))
        experts = Experts(router, config.size("moe_intermediate_size"), wz.gelu_mul)
    return _build(layers, shared, input_size, experts, config_json.cap(config, "final_logit_softcapping"))


def _layer_changes(config: Settings, windows: list[int | None]) -> list[dict[str, Any]]:
    """Give the sizes in which each layer differs, from either of transformers' spellings."""
    if "per_layer_config" not in config:
        full = {"head_dim": config.size("global_head_dim", 512)}
        if config.get("attention_k_eq_v", bool, False) and "num_global_key_value_heads" in config:
            full["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return [{} if window else full for window in windows]
    given = {key.lstrip("0") or "0": own for key, own in config.get("per_layer_config", dict).items()}
    by_layer = Settings(given, "per_layer_config.")
    changes = [by_layer.get(str(number), dict, {}) for number in range(len(windows))]
    by_layer.refuse_unasked()
    if others := {key for own in changes for key in own} - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"{min(others)} in per_layer_config is not supported")
    return changes


def from_gguf(metadata: Metadata) -> Architecture:
    slides = metadata.flags("attention.sliding_window_pattern", all_but_each(6, metadata.layers))
    size, layers = metadata.size("attention.sliding_window"), []
    full = metadata.rope(metadata.of_layer(0).sizes())
    sliding = metadata.sliding_rope(metadata.of_layer(0).sizes("_swa"))
    for number, does_slide in enumerate(slides):
        sizes = metadata.of_layer(number).sizes("_swa" if does_slide else "")
        k_eq_v = not does_slide and f"blk.{number}.attn_v.weight" not in metadata.tensors
        rope, window = (sliding, size) if does_slide else (full, None)
        layers.append((sizes, _attention(sizes, rope, window, keys_are_values=k_eq_v)))
    shared = metadata.size("attention.shared_kv_layers", 0, least=0, most=len(layers) - 1)
    input_size = metadata.size("embedding_length_per_layer_input", least=0)
    experts = None
    if metadata.size("expert_count", 0, least=0):
        experts = Experts(metadata.router(), metadata.size("expert_feed_forward_length"), wz.gelu_mul)
    return _build(layers, shared, input_size, experts, metadata.number("final_logit_softcapping", 0) or None)


def _attention(sizes: Sizes, rope: Rope, window: int | None, **options: Any) -> Attention:
    return sizes.attention(rope, window=window, scale=1.0, qk_norm=True, v_norm_eps=sizes.norm_eps, **options)


def _build(
    given: list[tuple[Sizes, Attention]], shared: int, input_size: int, experts: Experts | None, cap: float | None
) -> Architecture:
    """Put the layers together. Each of the `shared` last ones reads the cache of the last before them of its kind."""
    layers, last_of_kind = [], {}
    for number, (sizes, attention) in enumerate(given):
        kind = attention.window, attention.kv_heads, attention.head_dim
        if number < len(given) - shared:
            last_of_kind[kind] = number
        elif kind in last_of_kind:
            attention = replace(attention, kv_from=last_of_kind[kind])
        else:
            raise ValueError(f"layer {number} needs an earlier layer of its kind whose KV cache it can share")
        branches = gemma2.layer(sizes, attention).branches
        if experts:
            both = ExpertsBesideMlp(branches[1].block, experts, sizes.norm_eps)
            branches = branches[0], branches[1]._replace(norm=None, block=both)
        if input_size:
            branches += (Branch(None, PerLayerInput(sizes.width, input_size, number), sizes.norm("post_input_norm")),)
        layers.append(Layer(branches, Vector("scalar", 1)))
    embedding = PerLayerEmbedding(sizes.vocab_size, sizes.width, len(layers), sizes.norm("per_layer_norm", input_size))
    return gemma2.build(sizes, layers, cap, prelude=embedding if input_size else None)


_DEFAULTS = gemma2.GEMMA_DEFAULTS | {"vocab_size": 262144, "rope_parameters": _ROPES}
_TOWERS = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder.")
GEMMA4 = Family(
    "gemma4_text",
    ("Gemma4ForCausalLM", "Gemma4TextModel"),
    from_config,
    "gemma4",
    from_gguf,
    _DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    _NAMES,
    Wrapper("gemma4", "Gemma4ForConditionalGeneration", _TOWERS),
)
GEMMA4_UNIFIED = Family(
    "gemma4_unified_text",
    ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedTextModel"),
    from_config,
    defaults=_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0},
    names=_NAMES,
    wrapper=Wrapper("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", _TOWERS),
)
