"""GLM 4.5 to 4.7: RoPE on half of each head, and after some dense layers DeepSeek's experts."""

from typing import Any

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.attention import Attention
from wootz.llm.blocks.experts import Experts, Router
from wootz.llm.blocks.latent_attention import LatentAttention
from wootz.llm.blocks.mlp import Mlp
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor
from wootz.llm.models import config_json
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes

_SIGMOID = 2  # as GGUF numbers the scores


def from_config(config: Settings) -> Architecture:
    sizes, qk_norm = config_json.sizes(config), config.get("use_qk_norm", bool, False)
    biased = config_json.biased(config, "attention_bias") - {"o"}
    attention = sizes.attention(config_json.partial_rope(config, sizes), qk_norm=qk_norm, biased=biased)
    return with_experts_of_config(config, sizes, attention)


def from_gguf(metadata: Metadata) -> Architecture:
    metadata.skip_prediction_layers()
    sizes = metadata.sizes()
    rope = metadata.rope(sizes._replace(head_dim=metadata.size("rope.dimension_count", most=sizes.head_dim)))
    attention = sizes.attention(rope, qk_norm="blk.0.attn_q_norm.weight" in metadata.tensors)
    return with_experts_of_gguf(metadata, sizes, attention)


def with_experts_of_config(config: Settings, sizes: Sizes, attention: Attention | LatentAttention) -> Architecture:
    for key, value in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        config.allow(key, value)
    router = _router(
        sizes.width,
        config.size("n_routed_experts"),
        config.size("num_experts_per_tok"),
        normalize=config.get("norm_topk_prob", bool, True),
        groups=config.size("n_group"),
        top_groups=config.size("topk_group"),
        scale=config.positive("routed_scaling_factor"),
    )
    first = config.size("first_k_dense_replace", least=0)
    kinds = config.get("mlp_layer_types", list, ["dense" if n < first else "sparse" for n in range(sizes.layers)])
    if len(kinds) != sizes.layers or any(kind not in ("dense", "sparse") for kind in kinds):
        config.needs("mlp_layer_types", f"'dense' or 'sparse' for each of {sizes.layers} layers", kinds)
    experts = _experts(router, config.size("moe_intermediate_size"), config.size("n_shared_experts", 1, least=0))
    return sizes.architecture(sizes.layer(attention, sizes.mlp() if kind == "dense" else experts) for kind in kinds)


def with_experts_of_gguf(metadata: Metadata, sizes: Sizes, attention: Attention | LatentAttention) -> Architecture:
    metadata.allow("expert_gating_func", _SIGMOID)  # a model with other scores also lacks the tensor that corrects them
    router = _router(
        sizes.width,
        metadata.size("expert_count"),
        metadata.size("expert_used_count"),
        normalize=metadata.get("expert_weights_norm", bool, False),
        groups=metadata.size("expert_group_count", 1),
        top_groups=metadata.size("expert_group_used_count", 1),
        scale=metadata.positive("expert_weights_scale", 1),
    )
    experts = _experts(
        router, metadata.size("expert_feed_forward_length"), metadata.size("expert_shared_count", least=0)
    )
    first = metadata.size("leading_dense_block_count", 0, least=0)
    return sizes.architecture(
        sizes.layer(attention, sizes.mlp() if n < first else experts) for n in range(sizes.layers)
    )


def _router(width: int, experts: int, top_k: int, **options: Any) -> Router:
    return Router(width, experts, top_k, score="sigmoid", corrected=True, **options)


def _experts(router: Router, inner_width: int, shared: int) -> Experts:
    return Experts(
        router, inner_width, shared=Mlp(router.width, shared * inner_width, prefix="shared_") if shared else None
    )


def without_prediction_layers(architecture: Architecture, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leave out the layers after the last, which guess further tokens. Only those have an `eh_proj`."""
    extra = tuple(name.removesuffix("eh_proj.weight") for name in stored if name.endswith(".eh_proj.weight"))
    return {name: tensor for name, tensor in stored.items() if not name.startswith(extra)}


GLM4_MOE = Family(
    "glm4_moe",
    ("Glm4MoeForCausalLM",),
    from_config,
    "glm4moe",
    from_gguf,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "moe_intermediate_size": 1408}
    | {"n_routed_experts": 128, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1},
    names=NAMES | {"mlp_norm": Name(NAMES["mlp_norm"].folder, "post_attention_norm.weight")},
    adapt=without_prediction_layers,
)
