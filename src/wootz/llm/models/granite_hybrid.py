"""Granite 4: Granite with Mamba-2 in most layers, and with experts beside the MLP in the larger models."""

from dataclasses import replace

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.block import Block
from wootz.llm.blocks.decay import Decay
from wootz.llm.blocks.experts import Experts, Router
from wootz.llm.blocks.mamba import Mamba
from wootz.llm.blocks.mlp import Mlp
from wootz.llm.formats.settings import Settings
from wootz.llm.models import granite, granite_moe, recurrent
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.recurrent import FULL, LINEAR


def from_config(config: Settings) -> Architecture:
    width, router = config.size("hidden_size"), None
    if experts := config.size("num_local_experts", 8, least=0):
        router = Router(width, experts, config.size("num_experts_per_tok", 2))
    mlp = _mlp(width, config.size("shared_intermediate_size", 1024), router, config.size("intermediate_size"))
    config.allow("position_embedding_type", "rope", "nope")
    model = granite.from_config(config, mlp, has_rope=config.values.get("position_embedding_type") == "rope")
    recurrent.refuse_step_limit(config)
    mamba = Mamba(
        width,
        width * config.size("mamba_expand", 2),
        Decay(config.size("mamba_n_heads", 128), is_logarithm=True),
        groups=config.size("mamba_n_groups", 1),
        state_size=config.size("mamba_d_state", 256),
        taps=config.size("mamba_d_conv", 4),
        norm_eps=model.final_norm.eps,
        has_conv_bias=config.get("mamba_conv_bias", bool, True),
        biased=frozenset(("mixer_in", "mixer_out") if config.get("mamba_proj_bias", bool, False) else ()),
    )
    config.allow("mamba_d_head", "auto", mamba.inner_width // mamba.decay.heads)
    kinds = recurrent.layer_kinds(config, "layer_types", [LINEAR] * len(model.layers))
    return _with_mamba(model, mamba, [kind == FULL for kind in kinds])


def from_gguf(metadata: Metadata) -> Architecture:
    sizes, attends = recurrent.gguf_sizes(metadata)
    router = metadata.router() if metadata.size("expert_count", 0, least=0) else None
    metadata.ignore("expert_used_count")
    mlp = _mlp(sizes.width, metadata.size("expert_shared_feed_forward_length"), router, sizes.mlp_width)
    model = granite.from_gguf(metadata.overridden({"attention.head_count_kv": sizes.kv_heads}), mlp)
    return _with_mamba(model, recurrent.gguf_mamba(metadata, sizes), attends)


def _mlp(width: int, shared_width: int, router: Router | None, expert_width: int) -> Block:
    if router is None:
        return Mlp(width, shared_width)
    return Experts(router, expert_width, shared=Mlp(width, shared_width, prefix="shared_"))


def _with_mamba(model: Architecture, mamba: Mamba, attends: list[bool]) -> Architecture:
    """Replace attention in the layers that do not attend."""
    attending = model.layers[0]
    mixer, mlp = attending.branches
    scanning = attending._replace(branches=(mixer._replace(block=mamba), mlp))
    return replace(model, layers=tuple(attending if each else scanning for each in attends))


GRANITE_HYBRID = Family(
    "granitemoehybrid",
    ("GraniteMoeHybridForCausalLM",),
    from_config,
    "granitehybrid",
    from_gguf,
    names={
        **granite_moe.GRANITE_MOE.names,
        **recurrent.names("mamba"),
        **dict.fromkeys(("gate_up", "shared_gate_up"), Name("shared_mlp.input_linear.weight", "")),
        **{role: Name("", NAMES[role].gguf) for role in ("gate", "up", "shared_gate", "shared_up")},
        **{role: Name("shared_mlp.output_linear.weight", NAMES[role].gguf) for role in ("down", "shared_down")},
    },
)
