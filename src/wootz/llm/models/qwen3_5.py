"""The text model of Qwen3.5: three layers in four are a DeltaNet, and attention has a gate and a partial RoPE."""

from collections.abc import Sequence
from typing import Any

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.block import Block
from wootz.llm.blocks.decay import Decay
from wootz.llm.blocks.delta_net import DeltaNet
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, recurrent
from wootz.llm.models.family import NAMES, Family, Name, Wrapper
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.recurrent import FULL, LINEAR
from wootz.llm.models.sizes import Sizes, all_but_each

QWEN3_5_NAMES = {
    **NAMES,
    **recurrent.names("linear_attn"),
    "mlp_norm": Name("post_attention_layernorm.weight", "post_attention_norm.weight"),
    "mixer_in": Name("", "attn_qkv_gate.weight"),
    "mixer_qkv": Name("linear_attn.in_proj_qkv.weight", "attn_qkv.weight"),
    "mixer_z": Name("linear_attn.in_proj_z.weight", "attn_gate.weight"),
    "mixer_gates": Name("", "ssm_beta_alpha.weight"),
    "mixer_beta": Name("linear_attn.in_proj_b.weight", "ssm_beta.weight"),
    "mixer_step": Name("linear_attn.in_proj_a.weight", "ssm_alpha.weight"),
}


def from_config(config: Settings) -> Architecture:
    sizes = config_json.sizes(config)
    return with_config_mixers(config, sizes, [sizes.mlp()] * sizes.layers)


def from_gguf(metadata: Metadata) -> Architecture:
    metadata.skip_prediction_layers()
    sizes = metadata.sizes()
    return with_gguf_mixers(metadata, sizes, [sizes.mlp()] * sizes.layers, tiled=True)


def with_config_mixers(config: Settings, sizes: Sizes, mlps: Sequence[Block], **order: Any) -> Architecture:
    """Put a DeltaNet or attention before each of these feed-forward blocks."""
    usual = all_but_each(config.size("full_attention_interval", 4), sizes.layers)
    kinds = recurrent.layer_kinds(config, "layer_types", [LINEAR if linear else FULL for linear in usual])
    config.allow("attn_output_gate", True)
    given = config_json.rope_settings(config)
    share = Settings(given).positive("partial_rotary_factor", config.positive("partial_rotary_factor", 0.25))
    if share > 1:
        config.needs("partial_rotary_factor", "to be at most 1", share)
    # Its RoPE has three positions, which are equal for text.
    given |= {"mrope_section": None, "partial_rotary_factor": None}
    rope = config_json.rope(config, sizes._replace(head_dim=int(sizes.head_dim * share)), given)
    delta_net = DeltaNet(
        sizes.width,
        key_heads=config.size("linear_num_key_heads", 16),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        decay=Decay(config.size("linear_num_value_heads", 32), is_logarithm=True),
        taps=config.size("linear_conv_kernel_dim", 4),
        norm_eps=sizes.norm_eps,
        **order,
    )
    is_linear, biased = [kind == LINEAR for kind in kinds], config_json.biased(config, "attention_bias")
    return _build(sizes._replace(norm_offset=1.0), delta_net, rope, is_linear, mlps, biased)


def with_gguf_mixers(metadata: Metadata, sizes: Sizes, mlps: Sequence[Block], **order: Any) -> Architecture:
    """Do the same for a GGUF file, whose norms have had their 1 added."""
    metadata.ignore("rope.dimension_sections")  # they place images
    usual = all_but_each(metadata.size("full_attention_interval", 4), sizes.layers)
    rope = metadata.rope(sizes._replace(head_dim=metadata.size("rope.dimension_count", most=sizes.head_dim)))
    heads, inner_width = metadata.size("ssm.time_step_rank"), metadata.size("ssm.inner_size")
    if inner_width % heads:
        metadata.needs("ssm.inner_size", f"to be a multiple of the {heads} value heads", inner_width)
    delta_net = DeltaNet(
        sizes.width,
        key_heads=metadata.size("ssm.group_count"),
        key_dim=metadata.size("ssm.state_size"),
        value_dim=inner_width // heads,
        decay=Decay(heads, is_logarithm=False),
        taps=metadata.size("ssm.conv_kernel"),
        norm_eps=sizes.norm_eps,
        **order,
    )
    return _build(sizes, delta_net, rope, metadata.flags("attention.recurrent_layers", usual), mlps, frozenset())


def _build(
    sizes: Sizes, delta_net: DeltaNet, rope: Rope, is_linear: list[bool], mlps: Sequence[Block], biased: frozenset[str]
) -> Architecture:
    attention = sizes.attention(rope, qk_norm=True, gate="in q", biased=biased)
    mixers = (delta_net if linear else attention for linear in is_linear)
    return sizes.architecture(map(sizes.layer, mixers, mlps))


QWEN3_5 = Family(
    "qwen3_5_text",
    ("Qwen3_5ForCausalLM", "Qwen3_5TextModel"),
    from_config,
    "qwen35",
    from_gguf,
    defaults={"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768},
    names=QWEN3_5_NAMES,
    wrapper=Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", ("visual.",), tied=False),
    prediction_heads=("mtp.",),
)
