"""Gemma 2: GELU, a scaled embedding, a norm after each block too, soft caps, and a window in every other layer."""

from collections.abc import Iterable
from typing import Any

import wootz as wz
from wootz.llm.blocks.architecture import Architecture, Branch, Layer
from wootz.llm.blocks.attention import Attention
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes, all_but_each

GEMMA_NAMES = NAMES | {
    "post_attention_norm": Name("post_attention_layernorm.weight", "post_attention_norm.weight"),
    "mlp_norm": Name("pre_feedforward_layernorm.weight", "ffn_norm.weight"),
    "post_mlp_norm": Name("post_feedforward_layernorm.weight", "post_ffw_norm.weight"),
}


def from_config(config: Settings) -> Architecture:
    sizes = config_sizes(config)._replace(norm_offset=1.0)
    rope, options = config_json.rope(config, sizes), attention_options(config)
    options["softcap"] = config_json.cap(config, "attn_logit_softcapping")
    windows = config_json.windows(config, config_json.window(config), all_but_each(2, sizes.layers))
    layers = (layer(sizes, sizes.attention(rope, window=window, **options)) for window in windows)
    return build(sizes, layers, config_json.cap(config, "final_logit_softcapping"))


def from_gguf(metadata: Metadata) -> Architecture:
    """Read a file, whose norms have their 1 added already."""
    sizes, size = metadata.sizes(), metadata.size("attention.sliding_window", 4096)
    rope, softcap = metadata.rope(sizes), metadata.number("attn_logit_softcapping", 50) or None
    scale = gguf_scale(sizes, layers_of_27b=46)
    layers = (
        layer(sizes, sizes.attention(rope, window=size if slides else None, scale=scale, softcap=softcap))
        for slides in all_but_each(metadata.size("attention.sliding_window_pattern", 2), sizes.layers)
    )
    return build(sizes, layers, metadata.number("final_logit_softcapping", 30) or None)


def config_sizes(config: Settings) -> Sizes:
    config.allow("hidden_activation", "gelu_pytorch_tanh")
    config.ignore("hidden_act")  # as transformers does
    return config_json.sizes(config)


def attention_options(config: Settings) -> dict[str, Any]:
    scale = config.size("query_pre_attn_scalar") ** -0.5
    return {"scale": scale, "biased": config_json.biased(config, "attention_bias")}


def gguf_scale(sizes: Sizes, layers_of_27b: int) -> float | None:
    """Give the attention scale, which no file states. The 27B models, known by their depth, have an unusual one."""
    return (sizes.width / sizes.heads) ** -0.5 if sizes.layers == layers_of_27b else None


def layer(sizes: Sizes, attention: Attention) -> Layer:
    first = Branch(sizes.norm("attention_norm"), attention, sizes.norm("post_attention_norm"))
    second = Branch(sizes.norm("mlp_norm"), sizes.mlp(activation=wz.gelu_mul), sizes.norm("post_mlp_norm"))
    return Layer((first, second))


def build(sizes: Sizes, layers: Iterable[Layer], logit_cap: float | None, **options: Any) -> Architecture:
    scale = sizes.width**0.5
    return sizes.architecture(layers, embedding_scale=scale, logit_cap=logit_cap, outgrows_float16=True, **options)


GEMMA_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
GEMMA2 = Family(
    "gemma2",
    ("Gemma2ForCausalLM",),
    from_config,
    "gemma2",
    from_gguf,
    defaults={
        **GEMMA_DEFAULTS,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
    names=GEMMA_NAMES,
)
