"""Qwen3 with experts in some or all layers, alone or as the text model of Qwen3-VL."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.experts import Experts
from wootz.llm.blocks.positions import Rope
from wootz.llm.blocks.tensors import ExpertLinear
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor
from wootz.llm.models import config_json, llama
from wootz.llm.models.family import NAMES, Family, Wrapper
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes


def from_config(config: Settings) -> Architecture:
    sizes, normalize = config_json.sizes(config), config.get("norm_topk_prob", bool, False)
    return _from_config(config, sizes, config_json.rope(config, sizes), normalize, config_json.switched_window(config))


def from_vl_config(config: Settings) -> Architecture:
    config.allow("norm_topk_prob", True)
    sizes = config_json.sizes(config)
    rope = config_json.rope(config, sizes, config_json.rope_settings(config) | {"mrope_section": None})
    return _from_config(config, sizes, rope, normalize=True, window=None)


def _from_config(config: Settings, sizes: Sizes, rope: Rope, normalize: bool, window: int | None) -> Architecture:
    attention = sizes.attention(rope, qk_norm=True, window=window, biased=config_json.biased(config, "attention_bias"))
    experts = Experts(config_json.router(config, normalize=normalize), config.size("moe_intermediate_size"))
    dense, step = config.get("mlp_only_layers", list, []), config.size("decoder_sparse_step", 1)
    return sizes.architecture(
        sizes.layer(attention, sizes.mlp() if number in dense or (number + 1) % step else experts)
        for number in range(sizes.layers)
    )


def from_gguf(metadata: Metadata) -> Architecture:
    """Read a file. No key says whether the weights are normalized; in every published model they are."""
    metadata.ignore("rope.dimension_sections", "n_deepstack_layers")  # they place and add images
    metadata.allow("expert_shared_feed_forward_length", 0)
    sizes, experts = metadata.sizes(), Experts(metadata.router(), metadata.size("expert_feed_forward_length"))
    return llama.build(sizes, metadata.rope(sizes), mlp=experts, qk_norm=True)


def _with_rows_first(architecture: Architecture, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn experts that are stored as `[E, K, N]`, as they were published. As in transformers, their shape tells."""
    turned = {}
    for number, layer in enumerate(architecture.layers):
        for declared in layer.tensors():
            if isinstance(declared, ExpertLinear) and declared.rows != declared.columns:
                name = f"model.layers.{number}.{NAMES[declared.role].folder}"
                if name in stored and stored[name].shape[1:] == (declared.columns, declared.rows):
                    turned[name] = stored[name].transposed()
    return stored | turned


QWEN3_MOE = Family(
    "qwen3_moe",
    ("Qwen3MoeForCausalLM",),
    from_config,
    "qwen3moe",
    from_gguf,
    defaults={"num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
)
QWEN3_VL_MOE = Family(
    "qwen3_vl_moe_text",
    ("Qwen3VLMoeTextModel",),
    from_vl_config,
    "qwen3vlmoe",
    from_gguf,
    defaults={"num_key_value_heads": 16, "max_position_embeddings": 128000, "rope_theta": 5e5}
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
    wrapper=Wrapper("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", ("visual.",), tied=False),
    adapt=_with_rows_first,
)
