"""Qwen3: Qwen2 with a norm on each head of q and k in place of the biases."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, llama, qwen2
from wootz.llm.models.family import Family
from wootz.llm.models.gguf_metadata import Metadata


def from_config(config: Settings) -> Architecture:
    return qwen2.with_late_windows(config, qk_norm=True, biased=config_json.biased(config, "attention_bias"))


def from_gguf(metadata: Metadata) -> Architecture:
    sizes = metadata.sizes()
    return llama.build(sizes, metadata.rope(sizes), qk_norm=True)


QWEN3 = Family(
    "qwen3", ("Qwen3ForCausalLM",), from_config, "qwen3", from_gguf, {**qwen2.QWEN2.defaults, "head_dim": 128}
)
