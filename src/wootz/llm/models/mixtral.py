"""Mixtral: Mistral with experts in place of the MLP. Its GGUF files are Llama's."""

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.experts import Experts
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, llama
from wootz.llm.models.family import NAMES, Family, Name, renaming

_PARTS = {"expert_gate": "w1", "expert_up": "w3", "expert_down": "w2"}
_NAMES = NAMES | {"router": Name("block_sparse_moe.gate.weight", "")}
_NAMES |= {role: Name(f"block_sparse_moe.experts.{{}}.{part}.weight", "") for role, part in _PARTS.items()}


def from_config(config: Settings) -> Architecture:
    sizes = config_json.sizes(config)
    experts, window = (
        Experts(config_json.router(config), sizes.mlp_width),
        config_json.window_of_all(config, sizes.layers),
    )
    return llama.build(sizes, config_json.rope(config, sizes), mlp=experts, window=window)


MIXTRAL = Family(
    "mixtral",
    ("MixtralForCausalLM",),
    from_config,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_experts": 8, "num_experts_per_tok": 2},
    names=_NAMES,
    adapt=renaming({NAMES["router"].folder: _NAMES["router"].folder}),
)
