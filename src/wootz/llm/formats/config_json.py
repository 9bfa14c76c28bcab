"""A config.json as transformers reads it. A setting that would change the result is either followed or refused."""

from typing import Any

import wootz as wz
from wootz.llm.checkpoint import MAX_CONTEXT, MAX_LAYERS, Config
from wootz.llm.families import FAMILIES, Family
from wootz.llm.formats.settings import Settings

_BIASES = {"attention_bias": ("q", "k", "v", "o"), "mlp_bias": ("gate", "up", "down")}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ORIGINAL = "original_max_position_embeddings"
# The settings that no family varies, each with the values that the decoder implements.
_FIXED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "quantization": (),
    "per_layer_config": ({},),
}


def family_of(settings: Settings) -> Family:
    """Also fills in the family's defaults."""
    settings.allow("model_type", *FAMILIES)
    family = FAMILIES[settings.get("model_type", str)]
    older = [["LLaMAForCausalLM"]] * (family.name == "Llama")
    settings.allow("architectures", [f"{family.name}ForCausalLM"], *older)
    settings.fill(family.defaults)
    return family


def read(settings: Settings, family: Family) -> Config:
    for key, values in _FIXED.items():
        settings.allow(key, *values)
    if family.is_gemma:  # whose `hidden_act` transformers does not read
        settings.allow("hidden_activation", "gelu_pytorch_tanh")
    else:
        settings.allow("hidden_act", "silu", "swish")
        settings.allow("final_logit_softcapping")
        settings.allow("query_pre_attn_scalar")
    if family.name != "Gemma2":
        settings.allow("attn_logit_softcapping")
    biases = set(family.biases)
    for key, roles in _BIASES.items():
        if key not in family.bias_settings:
            settings.allow(key, False, *[True] * bool(family.biases and key == "attention_bias"))
        elif settings.get(key, bool, False):
            biases.update(roles)

    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    layers, max_context = (
        settings.size("num_hidden_layers", most=MAX_LAYERS),
        settings.size("max_position_embeddings", 2048, most=MAX_CONTEXT),
    )
    rope, local_rope = _ropes(settings, family, max_context)
    return Config(
        vocab_size=settings.size("vocab_size"),
        width=width,
        mlp_width=settings.size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=settings.size("head_dim", width // heads),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        max_context=max_context,
        rope=rope,
        local_rope=local_rope,
        windows=_windows(settings, family, layers),
        biases=frozenset(biases),
        qk_norm=family.qk_norm,
        is_gemma=family.is_gemma,
        norm_offset=float(family.is_gemma),
        attention_scale=settings.size("query_pre_attn_scalar") ** -0.5 if family.is_gemma else None,
        attention_cap=settings.number("attn_logit_softcapping", 0) or None,
        logit_cap=settings.number("final_logit_softcapping", 0) or None,
    )


def _windows(settings: Settings, family: Family, layers: int) -> tuple[int | None, ...]:
    if not family.windows:
        settings.allow("sliding_window")
    is_off = family.windows == "late" and not settings.get("use_sliding_window", bool, False)
    window = None if is_off or "sliding_window" not in settings.values else settings.size("sliding_window")
    if family.windows == "most":
        period = settings.size("sliding_window_pattern", family.period) if family.name == "Gemma3" else family.period
        slides = [(layer + 1) % period != 0 for layer in range(layers)]
    else:
        first = settings.get("max_window_layers", int, 0) if family.windows == "late" else 0
        slides = [window is not None and layer >= first for layer in range(layers)]
    usual = [_SLIDING if does else _FULL for does in slides]
    if family.windows in ("", "all"):
        settings.allow("layer_types", usual)
    kinds = settings.get("layer_types", list, usual)
    if len(kinds) != layers or any(kind not in (_SLIDING, _FULL) for kind in kinds):
        raise ValueError(f"layer_types needs {_SLIDING!r} or {_FULL!r} for each of {layers} layers, got {kinds!r:.60}")
    if window is None and _SLIDING in kinds:
        raise ValueError("has sliding layers, and no sliding_window in use")
    return tuple(window if kind == _SLIDING else None for kind in kinds)


def _ropes(settings: Settings, family: Family, max_context: int) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """That of all layers, or those of the full and the sliding ones: from both spellings, in transformers' order."""
    scaling, parameters = (settings.get(key, dict, {}) for key in ("rope_scaling", "rope_parameters"))
    if family.name != "Gemma3":
        # This key outranks its namesake among the RoPE settings. Gemma 3 does not read it.
        outer = {_ORIGINAL: settings.size(_ORIGINAL)} if _ORIGINAL in settings.values else {}
        return _rope(settings, (scaling or parameters) | outer, "rope_theta", max_context), None
    by_kind = Settings(parameters)
    full, sliding = by_kind.get(_FULL, dict, {}) | scaling, by_kind.get(_SLIDING, dict, {})
    by_kind.refuse_others("")
    return _rope(settings, full, "rope_theta", max_context), _rope(
        settings, sliding, "rope_local_base_freq", max_context
    )


def _rope(settings: Settings, given: dict[str, Any], theta: str, max_context: int) -> dict[str, Any]:
    stated = Settings(given)
    stated.allow("partial_rotary_factor", 1)
    for key in ("mrope_section", "llama_4_scaling_beta", _FULL, _SLIDING):
        stated.allow(key)
    for key, value in stated.values.items():
        if type(value) in (int, float):
            stated.number(key)
    rope = {"rope_theta": settings.number(theta, 10000), _ORIGINAL: max_context} | stated.values
    if "truncate" in given:  # true if absent, but false if null
        rope["truncate"] = bool(given["truncate"])
    try:
        wz.rope_tables(2, 0, scaling=rope)
    except (TypeError, ValueError) as error:
        raise ValueError(f"has RoPE settings that are not supported: {error}") from None
    return rope
