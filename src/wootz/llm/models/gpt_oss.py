"""gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.experts import Experts
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import FLOAT_TYPES, Tensor
from wootz.llm.models import config_json
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes, all_but_each

_NAMES = NAMES | {
    "sinks": Name("self_attn.sinks", "attn_sinks.weight"),
    "mlp_norm": Name(NAMES["mlp_norm"].folder, "post_attention_norm.weight"),
    "router": Name("mlp.router.weight", NAMES["router"].gguf),
    **{role: Name("", NAMES[role].gguf) for role in ("expert_gate", "expert_up", "expert_down")},
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, config_json.ORIGINAL_CONTEXT: 4096}


@dataclass(frozen=True)
class ClampedGate:
    alpha: float = 1.702
    limit: float = 7.0

    def __call__(self, gate: Array, up: Array, out: Array) -> Array:
        return wz.silu_mul(gate, up, alpha=self.alpha, limit=self.limit, up_offset=1.0, out=out)


def from_config(config: Settings) -> Architecture:
    sizes, usual = config_json.sizes(config), ClampedGate()
    gate = ClampedGate(config.positive("swiglu_alpha", usual.alpha), config.positive("swiglu_limit", usual.limit))
    experts = Experts(config_json.router(config, biased=True), sizes.mlp_width, gate, biased=True)
    windows = config_json.windows(config, config_json.window(config), all_but_each(2, sizes.layers))
    return _build(
        sizes, config_json.rope(config, sizes), windows, experts, config_json.biased(config, "attention_bias")
    )


def from_gguf(metadata: Metadata) -> Architecture:
    metadata.fill({"rope.scaling.yarn_truncate": False})  # the first files were written before there was this key
    sizes, size = metadata.sizes(), metadata.size("attention.sliding_window")
    experts = Experts(
        metadata.router(biased=True), metadata.size("expert_feed_forward_length"), ClampedGate(), biased=True
    )
    windows = [size if slides else None for slides in all_but_each(2, sizes.layers)]
    return _build(sizes, metadata.rope(sizes), windows, experts, frozenset())


def _build(
    sizes: Sizes, rope: Rope, windows: list[int | None], experts: Experts, biased: frozenset[str]
) -> Architecture:
    return sizes.architecture(
        sizes.layer(sizes.attention(rope, window=window, has_sinks=True, biased=biased), experts) for window in windows
    )


def _as_declared(architecture: Architecture, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn float experts, which are stored as `[E, K, N]`, and part the rows of gate and up, which alternate."""
    adapted = {}
    for name, tensor in stored.items():
        if name.endswith((".gate_up_proj", ".down_proj")) and tensor.type in FLOAT_TYPES and len(tensor.shape) == 3:
            tensor = tensor.transposed()
        is_interleaved = name.endswith((".gate_up_proj", ".gate_up_proj_bias"))
        adapted[name] = tensor._replace(read=partial(_even_rows_first, tensor)) if is_interleaved else tensor
    return adapted


def _even_rows_first(tensor: Tensor) -> HostArray:
    stack = tensor.read()
    return np.concatenate([stack[:, ::2], stack[:, 1::2]], axis=1)


GPT_OSS = Family(
    "gpt_oss",
    ("GptOssForCausalLM",),
    from_config,
    "gpt-oss",
    from_gguf,
    defaults={"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"rope_theta": 150000.0, "rope_parameters": _YARN, "sliding_window": 128, "attention_bias": True}
    | {"num_experts": 128, "num_experts_per_tok": 4},
    names=_NAMES,
    adapt=_as_declared,
)
