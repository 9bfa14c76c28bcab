"""SmolLM3: Llama without RoPE in every fourth layer."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json
from wootz.llm.models.family import Family
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import all_but_each


def from_config(config: Settings) -> Architecture:
    sizes, size = config_json.sizes(config), config_json.switched_window(config)
    rope, biased = config_json.rope(config, sizes), config_json.biased(config, "attention_bias", "mlp_bias")
    # Despite its name, the list has a 1 for each layer that does have RoPE.
    has_rope = config.flags("no_rope_layers", all_but_each(config.size("no_rope_layer_interval", 4), sizes.layers))
    windows = config_json.windows(config, size, [size is not None and not has for has in has_rope])
    return sizes.architecture(
        sizes.layer(sizes.attention(rope if has else None, window=window, biased=biased), sizes.mlp(biased=biased))
        for has, window in zip(has_rope, windows, strict=True)
    )


def from_gguf(metadata: Metadata) -> Architecture:
    sizes = metadata.sizes()
    rope = metadata.rope(sizes, interleaved=True)
    has_rope = metadata.flags("attention.rope_pattern", all_but_each(4, sizes.layers))
    return sizes.architecture(sizes.layer(sizes.attention(rope if has else None), sizes.mlp()) for has in has_rope)


SMOLLM3 = Family(
    "smollm3",
    ("SmolLM3ForCausalLM",),
    from_config,
    "smollm3",
    from_gguf,
    {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
)
