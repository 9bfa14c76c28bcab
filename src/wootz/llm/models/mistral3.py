"""Ministral 3: Mistral with queries that are scaled by their position."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.positions import QueryScale
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, llama
from wootz.llm.models.family import Family
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.mistral import MISTRAL

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1}


def from_config(config: Settings) -> Architecture:
    sizes, given = config_json.sizes(config), config_json.rope_settings(config)
    beta = Settings(given).number("llama_4_scaling_beta")
    rope = config_json.rope(config, sizes, given | {"llama_4_scaling_beta": None})
    scale = QueryScale(beta, Settings(rope.scaling).size(config_json.ORIGINAL_CONTEXT))
    return llama.build(sizes, rope, window=config_json.window_of_all(config, sizes.layers), query_scale=scale)


def from_gguf(metadata: Metadata) -> Architecture:
    """Read a file of Ministral 3, or of the plain Mistral inside a `mistral3` checkpoint."""
    sizes, beta = metadata.sizes(), metadata.number("attention.temperature_scale", 0)
    scale = QueryScale(beta, metadata.original_context(sizes)) if beta else None
    return llama.build(sizes, metadata.rope(sizes, interleaved=True), query_scale=scale)


MINISTRAL3 = Family(
    "ministral3",
    ("Ministral3ForCausalLM", "Ministral3Model"),
    from_config,
    "mistral3",
    from_gguf,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN | {config_json.ORIGINAL_CONTEXT: 16384, "llama_4_scaling_beta": 0.1},
    },
    wrapper=MISTRAL.wrapper,
    follows_tokenizer_class=False,
)
