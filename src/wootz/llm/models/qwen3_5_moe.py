"""Qwen3.5 with experts, and Qwen3-Next before it. Both have a shared expert behind a sigmoid."""

from collections.abc import Iterator
from dataclasses import dataclass

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.block import Block, Pass, State
from wootz.llm.blocks.experts import Experts, Router
from wootz.llm.blocks.mlp import Mlp
from wootz.llm.blocks.tensors import Declaration, Floats, Weights
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, qwen3_5
from wootz.llm.models.family import Family, Name, Wrapper
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes


@dataclass(frozen=True)
class _SharedExpert(Block):
    mlp: Mlp

    def tensors(self) -> Iterator[Declaration]:
        yield from self.mlp.tensors()
        # A file may store this row as a vector. Packed, its product has the same bits in any batch.
        yield Floats("shared_weight", (1, self.mlp.width), wz.pack)

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        gate = wz.linear(x, weights["shared_weight"], out=run.buffer("shared weight", 1, float32))
        update = self.mlp(x, weights, state, run)
        return wz.sigmoid_mul(gate, update, out=update)


def _experts(router: Router, inner_width: int, shared_width: int) -> Experts:
    return Experts(router, inner_width, shared=_SharedExpert(Mlp(router.width, shared_width, prefix="shared_")))


def _config_experts(config: Settings, normalize: bool) -> Experts:
    counts = config.size("num_experts"), config.size("num_experts_per_tok")
    widths = config.size("moe_intermediate_size", 512), config.size("shared_expert_intermediate_size", 512)
    return _experts(Router(config.size("hidden_size"), *counts, normalize=normalize), *widths)


def _gguf_experts(metadata: Metadata) -> tuple[Sizes, list[Block]]:
    metadata.skip_prediction_layers()
    widths = metadata.size("expert_feed_forward_length"), metadata.size("expert_shared_feed_forward_length")
    sizes = metadata.overridden({"feed_forward_length": 1}).sizes()  # which no layer has
    return sizes, [_experts(metadata.router(), *widths)] * sizes.layers


def from_config(config: Settings) -> Architecture:
    sizes = config_json.sizes(config.overridden({"intermediate_size": 1}))
    return qwen3_5.with_config_mixers(config, sizes, [_config_experts(config, normalize=True)] * sizes.layers)


def from_gguf(metadata: Metadata) -> Architecture:
    return qwen3_5.with_gguf_mixers(metadata, *_gguf_experts(metadata), tiled=True)


def next_from_config(config: Settings) -> Architecture:
    sizes, experts = config_json.sizes(config), _config_experts(config, config.get("norm_topk_prob", bool, True))
    dense, step = config.get("mlp_only_layers", list, []), config.size("decoder_sparse_step", 1)
    mlps = [sizes.mlp() if layer in dense or (layer + 1) % step else experts for layer in range(sizes.layers)]
    return qwen3_5.with_config_mixers(config, sizes, mlps, qkvz_by_key_head=True, gates_by_key_head=True)


def next_from_gguf(metadata: Metadata) -> Architecture:
    is_fused = any(name.endswith("ssm_in.weight") for name in metadata.tensors)  # as the first converter left it
    return qwen3_5.with_gguf_mixers(
        metadata, *_gguf_experts(metadata), qkvz_by_key_head=is_fused, gates_by_key_head=True
    )


_NAMES = {
    **qwen3_5.QWEN3_5_NAMES,
    "shared_weight": Name("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"),
    **{
        f"shared_{role}": Name(f"mlp.shared_expert.{role}_proj.weight", f"ffn_{role}_shexp.weight")
        for role in ("gate", "up", "down")
    },
}
_DEFAULTS = {**qwen3_5.QWEN3_5.defaults, "num_key_value_heads": 2}
QWEN3_5_MOE = Family(
    "qwen3_5_moe_text",
    ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel"),
    from_config,
    "qwen35moe",
    from_gguf,
    defaults=_DEFAULTS | {"num_experts": 256, "num_experts_per_tok": 8},
    names=_NAMES,
    wrapper=Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", ("visual.",), tied=False),
    prediction_heads=("mtp.",),
)
QWEN3_NEXT = Family(
    "qwen3_next",
    ("Qwen3NextForCausalLM",),
    next_from_config,
    "qwen3next",
    next_from_gguf,
    defaults=_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10},
    names={
        **_NAMES,
        "mixer_in": Name("linear_attn.in_proj_qkvz.weight", "ssm_in.weight"),
        "mixer_gates": Name("linear_attn.in_proj_ba.weight", "ssm_ba.weight"),
        **{role: Name("", _NAMES[role].gguf) for role in ("mixer_qkv", "mixer_z")},
        **dict.fromkeys(("mixer_beta", "mixer_step"), Name("", "")),
    },
    prediction_heads=("mtp.",),
)
