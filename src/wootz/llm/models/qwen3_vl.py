"""The text model of Qwen3-VL. Its RoPE has three positions, which are equal for text, so it is Qwen3's."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, llama, qwen3
from wootz.llm.models.family import Family, Wrapper
from wootz.llm.models.gguf_metadata import Metadata


def from_config(config: Settings) -> Architecture:
    sizes = config_json.sizes(config)
    rope = config_json.rope(config, sizes, config_json.rope_settings(config) | {"mrope_section": None})
    return llama.build(sizes, rope, config_json.biased(config, "attention_bias"), qk_norm=True)


def from_gguf(metadata: Metadata) -> Architecture:
    metadata.ignore("rope.dimension_sections", "n_deepstack_layers")  # they place and add images
    return qwen3.from_gguf(metadata)


QWEN3_VL = Family(
    "qwen3_vl_text",
    ("Qwen3VLTextModel",),
    from_config,
    "qwen3vl",
    from_gguf,
    defaults={"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5},
    wrapper=Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", ("visual.",), tied=False),
)
