"""Phi-3 and Phi-4: Llama with fused matrices, LongRoPE, and perhaps RoPE on only a part of each head."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, llama
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata

_NAMES = NAMES | {
    "qkv": Name("self_attn.qkv_proj.weight", "attn_qkv.weight"),
    "gate_up": Name("mlp.gate_up_proj.weight", "ffn_up.weight"),
}


def from_config(config: Settings) -> Architecture:
    sizes, given = config_json.sizes(config), config_json.rope_settings(config)
    if given.get("rope_type", given.get("type")) in ("su", "yarn"):  # this family's older names for it
        given["rope_type"] = "longrope"
    rope = config_json.partial_rope(config, sizes, given)
    return llama.build(sizes, rope, window=config_json.window_of_all(config, sizes.layers))


def from_gguf(metadata: Metadata) -> Architecture:
    """Read a file. Its window counts, as in transformers, although llama.cpp leaves it out."""
    sizes = metadata.sizes()
    dim = metadata.size("rope.dimension_count", sizes.head_dim, most=sizes.head_dim)
    rope = metadata.rope(sizes._replace(head_dim=dim))
    if "rope_factors_long.weight" in metadata.tensors:
        longrope = {
            "rope_type": "longrope",
            "short_factor": metadata.take_factors("rope_factors_short.weight", dim),
            "long_factor": metadata.take_factors("rope_factors_long.weight", dim),
            "attention_factor": metadata.positive("rope.scaling.attn_factor", 1),
        }
        rope = Rope(dim, {**rope.scaling, **longrope})
    return llama.build(sizes, rope, window=metadata.window())


PHI3 = Family(
    "phi3",
    ("Phi3ForCausalLM",),
    from_config,
    "phi3",
    from_gguf,
    defaults={"max_position_embeddings": 4096, config_json.ORIGINAL_CONTEXT: 4096, "rms_norm_eps": 1e-5},
    names=_NAMES,
    follows_tokenizer_class=False,
)
