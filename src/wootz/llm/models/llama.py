"""Llama, and the many models that are built like it, such as SmolLM2."""

from typing import Any

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.block import Block
from wootz.llm.blocks.experts import Experts
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json
from wootz.llm.models.family import Family
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes


def from_config(config: Settings) -> Architecture:
    sizes = config_json.sizes(config)
    return build(sizes, config_json.rope(config, sizes), config_json.biased(config, "attention_bias", "mlp_bias"))


def from_gguf(metadata: Metadata) -> Architecture:
    sizes = metadata.sizes()
    has_experts = metadata.size("expert_count", 0, least=0) > 0  # as Mixtral's files do
    experts = Experts(metadata.router(), sizes.mlp_width) if has_experts else None
    return build(sizes, metadata.rope(sizes, interleaved=True), mlp=experts, window=metadata.window())


def build(
    sizes: Sizes, rope: Rope, biased: frozenset[str] = frozenset(), mlp: Block | None = None, **attention: Any
) -> Architecture:
    """Make a model whose layers are all alike. `attention` has further options of that block."""
    layer = sizes.layer(sizes.attention(rope, biased=biased, **attention), mlp or sizes.mlp(biased=biased))
    return sizes.architecture([layer] * sizes.layers)


LLAMA = Family("llama", ("LlamaForCausalLM", "LLaMAForCausalLM"), from_config, "llama", from_gguf)
