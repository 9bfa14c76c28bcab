"""LFM2 with experts, behind a sigmoid router, in all but its first layers."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.block import Block
from wootz.llm.blocks.experts import Experts, Router
from wootz.llm.formats.settings import Settings
from wootz.llm.models import lfm2, recurrent
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes

_SIGMOID = 2  # among a GGUF file's gating functions


def from_config(config: Settings) -> Architecture:
    sizes = lfm2.config_sizes(config)
    router = Router(
        sizes.width,
        config.size("num_experts", 32),
        config.size("num_experts_per_tok", 4),
        score="sigmoid",
        normalize=config.get("norm_topk_prob", bool, True),
        corrected=config.get("use_expert_bias", bool, True),
        scale=config.positive("routed_scaling_factor", 1),
    )
    experts = Experts(router, config.size("moe_intermediate_size", 1792))
    return lfm2.with_config_mixers(config, sizes, _mlps(sizes, config.size("num_dense_layers", 2, least=0), experts))


def from_gguf(metadata: Metadata) -> Architecture:
    metadata.allow("expert_gating_func", _SIGMOID)
    sizes, attends = recurrent.gguf_sizes(metadata)
    router = metadata.router(score="sigmoid", corrected=any("exp_probs_b" in name for name in metadata.tensors))
    experts = Experts(router, metadata.size("expert_feed_forward_length"))
    mlps = _mlps(sizes, metadata.size("leading_dense_block_count", least=0), experts)
    return lfm2.with_gguf_mixers(metadata, sizes, attends, mlps)


def _mlps(sizes: Sizes, dense: int, experts: Experts) -> list[Block]:
    return [sizes.mlp() if layer < dense else experts for layer in range(sizes.layers)]


_IN_FOLDER = {
    "router": "gate.weight",
    "score_correction": "expert_bias",
    "experts_gate_up": "experts.gate_up_proj",
    "experts_down": "experts.down_proj",
    "expert_gate": "experts.{}.w1.weight",
    "expert_up": "experts.{}.w3.weight",
    "expert_down": "experts.{}.w2.weight",
}
LFM2_MOE = Family(
    "lfm2_moe",
    ("Lfm2MoeForCausalLM",),
    from_config,
    "lfm2moe",
    from_gguf,
    lfm2.LFM2.defaults,
    lfm2.LFM2_NAMES | {role: Name(f"feed_forward.{name}", NAMES[role].gguf) for role, name in _IN_FOLDER.items()},
)
