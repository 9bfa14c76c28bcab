"""LFM2: most layers have a short convolution between two gates in place of attention."""

from collections.abc import Sequence

from wootz.core.sizes import round_up
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.block import Block
from wootz.llm.blocks.convolution import GatedConvolution
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, recurrent
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.recurrent import FULL
from wootz.llm.models.sizes import Sizes

LFM2_NAMES = NAMES | {
    "final_norm": Name("model.embedding_norm.weight", "token_embd_norm.weight"),
    "attention_norm": Name("operator_norm.weight", "attn_norm.weight"),
    "o": Name("self_attn.out_proj.weight", "attn_output.weight"),
    "q_norm": Name("self_attn.q_layernorm.weight", "attn_q_norm.weight"),
    "k_norm": Name("self_attn.k_layernorm.weight", "attn_k_norm.weight"),
    "mixer_in": Name("conv.in_proj.weight", "shortconv.in_proj.weight"),
    "mixer_out": Name("conv.out_proj.weight", "shortconv.out_proj.weight"),
    "conv": Name("conv.conv.weight", "shortconv.conv.weight"),
    "conv_bias": Name("conv.conv.bias", "shortconv.conv.bias"),
    "mlp_norm": Name("ffn_norm.weight", "ffn_norm.weight"),
    "gate": Name("feed_forward.w1.weight", "ffn_gate.weight"),
    "up": Name("feed_forward.w3.weight", "ffn_up.weight"),
    "down": Name("feed_forward.w2.weight", "ffn_down.weight"),
}


def from_config(config: Settings) -> Architecture:
    width = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.get("block_auto_adjust_ff_dim", bool, True):
        scaled = int(config.positive("block_ffn_dim_multiplier", 1) * (2 * width // 3))
        width = round_up(scaled, config.size("block_multiple_of", 256))
    sizes = config_sizes(config.overridden({"intermediate_size": width}))
    return with_config_mixers(config, sizes, [sizes.mlp()] * sizes.layers)


def from_gguf(metadata: Metadata) -> Architecture:
    sizes, attends = recurrent.gguf_sizes(metadata)
    return with_gguf_mixers(metadata, sizes, attends, [sizes.mlp()] * sizes.layers)


def config_sizes(config: Settings) -> Sizes:
    return config_json.sizes(config)._replace(norm_eps=config.number("norm_eps", 1e-5))


def with_config_mixers(config: Settings, sizes: Sizes, mlps: Sequence[Block]) -> Architecture:
    """Put a convolution or attention before each of these feed-forward blocks."""
    if "tie_embedding" in config:  # the older name, which wins
        config.values["tie_word_embeddings"] = config.get("tie_embedding", bool)
    listed = config.get("full_attn_idxs", list, list(range(sizes.layers)))
    usual = [FULL if layer in listed else "conv" for layer in range(sizes.layers)]
    kinds = recurrent.layer_kinds(config, "layer_types", usual, {FULL: FULL, "conv": "conv"})
    convolution = GatedConvolution(sizes.width, config.size("conv_L_cache", 3), config.get("conv_bias", bool, False))
    return _build(sizes, convolution, config_json.rope(config, sizes), [kind == FULL for kind in kinds], mlps)


def with_gguf_mixers(metadata: Metadata, sizes: Sizes, attends: list[bool], mlps: Sequence[Block]) -> Architecture:
    convolution = GatedConvolution(sizes.width, metadata.size("shortconv.l_cache"), recurrent.has_conv_bias(metadata))
    return _build(sizes, convolution, metadata.rope(sizes), attends, mlps)


def _build(sizes: Sizes, convolution: Block, rope: Rope, attends: list[bool], mlps: Sequence[Block]) -> Architecture:
    attention = sizes.attention(rope, qk_norm=True)
    return sizes.architecture(map(sizes.layer, (attention if each else convolution for each in attends), mlps))


LFM2 = Family(
    "lfm2",
    ("Lfm2ForCausalLM", "LFM2ForCausalLM"),
    from_config,
    "lfm2",
    from_gguf,
    {"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6, "tie_word_embeddings": True},
    LFM2_NAMES,
)
