"""Granite: Llama with four multipliers."""

from typing import NamedTuple

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.block import Block
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json
from wootz.llm.models.family import Family
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes


class Multipliers(NamedTuple):
    embedding: float
    attention: float  # the scale of the scores
    residual: float  # of each block's update
    logits: float  # a divisor


def from_config(config: Settings, experts: Block | None = None, has_rope: bool = True) -> Architecture:
    sizes = config_json.sizes(config)
    biased = config_json.biased(config, "attention_bias", *([] if experts else ["mlp_bias"]))
    keys = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
    multipliers = Multipliers(*(config.positive(key, 1) for key in keys))
    return _build(sizes, config_json.rope(config, sizes) if has_rope else None, multipliers, biased, experts)


def from_gguf(metadata: Metadata, experts: Block | None = None) -> Architecture:
    if experts is None and "ssm.inner_size" in metadata:  # a Granite 4 without Mamba layers, which keeps their keys
        metadata.ignore(*(key for key in metadata.values if key.startswith("ssm.")))
        width = metadata.size("expert_shared_feed_forward_length")
        metadata = metadata.of_layer(0).overridden({"feed_forward_length": width})
    sizes = metadata.sizes()
    multipliers = Multipliers(
        embedding=metadata.positive("embedding_scale", 1),
        attention=metadata.positive("attention.scale", sizes.head_dim**-0.5),
        residual=metadata.positive("residual_scale", 1),
        logits=metadata.positive("logit_scale"),
    )
    rope = metadata.rope(sizes, interleaved=True)
    has_rope = metadata.get("rope.scaling.finetuned", bool, True)  # this family's files use the key as a switch
    return _build(sizes, rope if has_rope else None, multipliers, frozenset(), experts)


def _build(
    sizes: Sizes, rope: Rope | None, multipliers: Multipliers, biased: frozenset[str], experts: Block | None
) -> Architecture:
    attention = sizes.attention(rope, scale=multipliers.attention, biased=biased)
    layers = [sizes.layer(attention, experts or sizes.mlp(biased=biased), multipliers.residual)] * sizes.layers
    return sizes.architecture(layers, embedding_scale=multipliers.embedding, logit_scale=1 / multipliers.logits)


GRANITE = Family(
    "granite",
    ("GraniteForCausalLM",),
    from_config,
    "granite",
    from_gguf,
    follows_tokenizer_class=False,
)
