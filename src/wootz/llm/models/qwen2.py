"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a window in the later layers."""

from typing import Any

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, llama
from wootz.llm.models.family import Family
from wootz.llm.models.gguf_metadata import Metadata

_BIASED = frozenset(("q", "k", "v"))


def from_config(config: Settings) -> Architecture:
    config.allow("attention_bias", False, True)  # it has them either way
    return with_late_windows(config, biased=_BIASED)


def from_gguf(metadata: Metadata) -> Architecture:
    """Read a file. No key says from which layer on a window holds, so a file with one is refused."""
    sizes = metadata.sizes()
    return llama.build(sizes, metadata.rope(sizes), _BIASED)


def with_late_windows(config: Settings, **attention: Any) -> Architecture:
    sizes, size = config_json.sizes(config), config_json.switched_window(config)
    rope, first = config_json.rope(config, sizes), config.get("max_window_layers", int)
    windows = config_json.windows(config, size, [size is not None and n >= first for n in range(sizes.layers)])
    return sizes.architecture(
        sizes.layer(sizes.attention(rope, window=window, **attention), sizes.mlp()) for window in windows
    )


QWEN2 = Family(
    "qwen2",
    ("Qwen2ForCausalLM",),
    from_config,
    "qwen2",
    from_gguf,
    {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
)
