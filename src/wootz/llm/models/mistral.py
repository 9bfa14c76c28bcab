"""Mistral: Llama with a sliding window. Its GGUF files are Llama's."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, llama
from wootz.llm.models.family import Family, Wrapper


def from_config(config: Settings) -> Architecture:
    sizes = config_json.sizes(config)
    return llama.build(sizes, config_json.rope(config, sizes), window=config_json.window_of_all(config, sizes.layers))


MISTRAL = Family(
    "mistral",
    ("MistralForCausalLM",),
    from_config,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    wrapper=Wrapper("mistral3", "Mistral3ForConditionalGeneration", ("vision_tower.", "multi_modal_projector.")),
    follows_tokenizer_class=False,
)
