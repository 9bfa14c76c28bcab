"""Granite MoE: Granite with experts in place of the MLP."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.experts import Experts
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, granite
from wootz.llm.models.family import NAMES, Family, Name, renaming
from wootz.llm.models.gguf_metadata import Metadata

_NAMES = NAMES | {
    "router": Name("block_sparse_moe.router.layer.weight", NAMES["router"].gguf),
    "experts_gate_up": Name("block_sparse_moe.input_linear.weight", NAMES["experts_gate_up"].gguf),
    "experts_down": Name("block_sparse_moe.output_linear.weight", NAMES["experts_down"].gguf),
    **{role: Name("", NAMES[role].gguf) for role in ("expert_gate", "expert_up", "expert_down")},
}
_IN_MEMORY = {"router": "router.weight", "experts_gate_up": "experts.gate_up_proj", "experts_down": "experts.down_proj"}


def from_config(config: Settings) -> Architecture:
    return granite.from_config(config, Experts(config_json.router(config), config.size("intermediate_size")))


def from_gguf(metadata: Metadata) -> Architecture:
    metadata.allow("expert_shared_feed_forward_length", 0)
    return granite.from_gguf(metadata, Experts(metadata.router(), metadata.sizes().mlp_width))


GRANITE_MOE = Family(
    "granitemoe",
    ("GraniteMoeForCausalLM",),
    from_config,
    "granitemoe",
    from_gguf,
    defaults={"num_experts": 8, "num_experts_per_tok": 2},
    names=_NAMES,
    adapt=renaming({f"block_sparse_moe.{name}": _NAMES[role].folder for role, name in _IN_MEMORY.items()}),
)
