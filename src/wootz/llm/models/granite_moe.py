"""Granite MoE: Granite with experts in place of the MLP."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.experts import Experts, Router
from wootz.llm.formats.settings import Settings
from wootz.llm.models import granite
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata


def from_config(config: Settings) -> Architecture:
    router = Router(config.size("hidden_size"), config.size("num_local_experts"), config.size("num_experts_per_tok"))
    return granite.from_config(config, Experts(router, config.size("intermediate_size")))


def from_gguf(metadata: Metadata) -> Architecture:
    metadata.allow("expert_shared_feed_forward_length", 0)
    return granite.from_gguf(metadata, Experts(metadata.router(), metadata.sizes().mlp_width))


GRANITE_MOE = Family(
    "granitemoe",
    ("GraniteMoeForCausalLM",),
    from_config,
    "granitemoe",
    from_gguf,
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    names=NAMES
    | {
        "router": Name("block_sparse_moe.router.layer.weight", NAMES["router"].gguf),
        "experts_gate_up": Name("block_sparse_moe.input_linear.weight", NAMES["experts_gate_up"].gguf),
        "experts_down": Name("block_sparse_moe.output_linear.weight", NAMES["experts_down"].gguf),
        **{role: Name("", NAMES[role].gguf) for role in ("expert_gate", "expert_up", "expert_down")},
    },
)
