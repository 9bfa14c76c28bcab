"""Gemma 3: Gemma 2 with norms on q and k, and five sliding layers in six, which have a RoPE of their own."""

from typing import Any

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, gemma2
from wootz.llm.models.family import Family, Wrapper
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes, all_but_each


def from_config(config: Settings) -> Architecture:
    sizes = gemma2.config_sizes(config)._replace(norm_offset=1.0)
    full, sliding = config_json.rope_settings_by_kind(config)
    full_rope = config_json.rope(config, sizes, full | config.get("rope_scaling", dict, {}))
    sliding_rope = config_json.rope(config, sizes, sliding, theta="rope_local_base_freq")
    usual = all_but_each(config.size("sliding_window_pattern", 6), sizes.layers)
    windows = config_json.windows(config, config_json.window(config), usual)
    cap = config_json.cap(config, "final_logit_softcapping")
    return _build(sizes, windows, full_rope, sliding_rope, cap, **gemma2.attention_options(config))


def from_gguf(metadata: Metadata) -> Architecture:
    """Read a file, whose norms have their 1 added already."""
    sizes, size = metadata.sizes(), metadata.window()
    usual = all_but_each(metadata.size("attention.sliding_window_pattern", 6), sizes.layers)
    windows = [size if slides else None for slides in usual]
    cap, scale = metadata.number("final_logit_softcapping", 0) or None, gemma2.gguf_scale(sizes, layers_of_27b=62)
    return _build(sizes, windows, metadata.rope(sizes), metadata.sliding_rope(sizes), cap, scale=scale)


def _build(
    sizes: Sizes, windows: list[int | None], full: Rope, sliding: Rope, logit_cap: float | None, **attention: Any
) -> Architecture:
    layers = (
        gemma2.layer(sizes, sizes.attention(sliding if window else full, window=window, qk_norm=True, **attention))
        for window in windows
    )
    return gemma2.build(sizes, layers, logit_cap)


GEMMA3 = Family(
    "gemma3_text",
    ("Gemma3ForCausalLM", "Gemma3TextModel"),
    from_config,
    "gemma3",
    from_gguf,
    defaults={
        **gemma2.GEMMA_DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    names=gemma2.GEMMA_NAMES,
    wrapper=Wrapper(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        ("vision_tower.", "multi_modal_projector."),
        unread=("final_logit_softcapping",),
    ),
)
