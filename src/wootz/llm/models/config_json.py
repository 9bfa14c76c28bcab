"""The keys that families share in a config.json, read as transformers reads them."""

from collections.abc import Mapping
from typing import Any

from wootz.llm.blocks.experts import Router
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.models.sizes import MAX_CONTEXT, MAX_HEAD_DIM, MAX_LAYERS, Sizes

SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL_CONTEXT = "original_max_position_embeddings"
_BIASES = {"attention_bias": ("q", "k", "v", "o"), "mlp_bias": ("gate", "up", "down")}
# Keys that change what some model computes, each with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    **dict.fromkeys(["use_bidirectional_attention", "rope_interleaved", "use_mrope", *_BIASES], (False,)),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "dual_chunk_attention_config", "quantization"], ()),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"], ()),
}


def refuse_unread(config: Settings, layers: int) -> None:
    """Refuse a setting that asks for more than the family has read."""
    neutral = _NEUTRAL | {"layer_types": ([FULL] * layers,)}
    for key in config.unasked():
        if key in neutral:
            config.allow(key, *neutral[key])


def sizes(config: Settings) -> Sizes:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    return Sizes(
        vocab_size=config.size("vocab_size"),
        width=width,
        mlp_width=config.size("intermediate_size"),
        layers=config.size("num_hidden_layers", most=MAX_LAYERS),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=config.size("head_dim", width // heads, most=MAX_HEAD_DIM),
        max_context=config.size("max_position_embeddings", 2048, most=MAX_CONTEXT),
        norm_eps=config.number("rms_norm_eps", 1e-6),
    )


def biased(config: Settings, *keys: str) -> frozenset[str]:
    """Give the roles of the matrices to which these keys give a bias."""
    return frozenset(role for key in keys if config.get(key, bool, False) for role in _BIASES[key])


def router(config: Settings, **options: Any) -> Router:
    """Read how many experts there are, in either of transformers' spellings, and how many a token takes."""
    experts = config.size("num_local_experts" if "num_local_experts" in config else "num_experts")
    return Router(config.size("hidden_size"), experts, config.size("num_experts_per_tok"), **options)


def cap(config: Settings, key: str) -> float | None:
    return config.number(key, 0) or None


def window(config: Settings) -> int | None:
    return config.size("sliding_window") if "sliding_window" in config else None


def switched_window(config: Settings) -> int | None:
    """Give the window of a family in which `use_sliding_window` turns it on."""
    config.ignore("sliding_window")
    return window(config) if config.get("use_sliding_window", bool, False) else None


def windows(config: Settings, size: int | None, usually_slides: list[bool]) -> list[int | None]:
    """Give each layer's window, by `layer_types` or else as is usual for the family."""
    kinds = config.get("layer_types", list, [SLIDING if slides else FULL for slides in usually_slides])
    if len(kinds) != len(usually_slides) or any(kind not in (SLIDING, FULL) for kind in kinds):
        config.needs("layer_types", f"{SLIDING!r} or {FULL!r} for each of {len(usually_slides)} layers", kinds)
    if size is None and SLIDING in kinds:
        raise ValueError("has sliding layers, and no sliding_window in use")
    return [size if kind == SLIDING else None for kind in kinds]


def window_of_all(config: Settings, layers: int) -> int | None:
    """Give the window of a family in which all layers slide, or none."""
    size = window(config)
    config.allow("layer_types", [SLIDING if size else FULL] * layers)
    return size


def rope_settings(config: Settings) -> dict[str, Any]:
    """Give the RoPE settings of a family that has one RoPE: from both spellings, in transformers' order."""
    scaling, parameters = (config.get(key, dict, {}) for key in ("rope_scaling", "rope_parameters"))
    outer = {ORIGINAL_CONTEXT: config.size(ORIGINAL_CONTEXT)} if ORIGINAL_CONTEXT in config else {}
    return (scaling or parameters) | outer


def rope(config: Settings, sizes: Sizes, given: Mapping[str, Any] | None = None, theta: str = "rope_theta") -> Rope:
    """Make the RoPE of whole heads. A family takes the settings that it follows itself out of `given`."""
    given = rope_settings(config) if given is None else given
    stated = Settings(given)
    if stated.values.get("rope_type") != "proportional":
        stated.allow("partial_rotary_factor", 1)
    for key in ("mrope_section", "llama_4_scaling_beta", FULL, SLIDING):
        stated.allow(key)
    for key, value in stated.values.items():
        if type(value) in (int, float):
            stated.number(key)
    scaling = {"rope_theta": config.number(theta, 10000), ORIGINAL_CONTEXT: sizes.max_context} | stated.values
    if "truncate" in given:  # true if absent, but false if null
        scaling["truncate"] = bool(given["truncate"])
    if scaling.get("rope_type", scaling.get("type")) == "longrope":
        # The model's whole context decides the attention factor, whatever part of it is loaded.
        scaling.setdefault("factor", sizes.max_context / stated.positive(ORIGINAL_CONTEXT, sizes.max_context))
    return Rope(sizes.head_dim, scaling)


def partial_rope(config: Settings, sizes: Sizes, given: Mapping[str, Any] | None = None) -> Rope:
    """Make the RoPE of the first `partial_rotary_factor` of each head."""
    given = rope_settings(config) if given is None else given
    share = Settings(given).positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1))
    if share > 1:
        config.needs("partial_rotary_factor", "to be at most 1", share)
    return rope(config, sizes._replace(head_dim=int(sizes.head_dim * share)), {**given, "partial_rotary_factor": None})


def rope_settings_by_kind(config: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give the RoPE settings of the full layers and of the sliding ones."""
    by_kind = Settings(config.get("rope_parameters", dict, {}))
    full, sliding = by_kind.get(FULL, dict, {}), by_kind.get(SLIDING, dict, {})
    by_kind.refuse_unasked()
    return full, sliding
