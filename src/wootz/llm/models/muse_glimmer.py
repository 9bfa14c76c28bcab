"""The text model of Muse Glimmer: a gate on attention, a norm after each block too, and RoPE only in windows."""

from collections.abc import Iterable
from typing import NamedTuple

import wootz as wz
from wootz.core.arrays import Array
from wootz.llm.blocks.architecture import Architecture, Branch, Layer
from wootz.llm.blocks.attention import Attention
from wootz.llm.blocks.block import Pass
from wootz.llm.blocks.tensors import Declaration, Weights
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json
from wootz.llm.models.family import Family, Name, Wrapper
from wootz.llm.models.gemma2 import GEMMA_NAMES
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.sizes import Sizes, all_but_each

_POST_NORM_EPS = 1e-8  # no GGUF file states it


class _NormedEmbedding(NamedTuple):
    eps: float

    def tensors(self) -> Iterable[Declaration]:
        return ()

    def __call__(self, embedded: Array, weights: Weights, run: Pass) -> None:
        wz.rms_norm(embedded, eps=self.eps, out=embedded)


def from_config(config: Settings) -> Architecture:
    config.allow("hidden_activation", "silu")
    sizes = config_json.sizes(config)._replace(norm_offset=1.0)
    rope = config_json.rope(config, sizes)
    usual = [(sizes.layers - 1 - layer) % 4 != 0 for layer in range(sizes.layers)]
    # transformers takes a layer's theta only as a switch.
    thetas = config.get("layer_rope_theta", list, [rope.scaling["rope_theta"] * slides for slides in usual])
    if len(thetas) != sizes.layers or any(theta not in (0, rope.scaling["rope_theta"]) for theta in thetas):
        config.needs("layer_rope_theta", f"0 or the model's rope_theta for each of {sizes.layers} layers", thetas)
    options = {
        "scale": config.positive("qk_scale_factor", 3.87) * sizes.head_dim**-0.5,
        "qk_norm_eps": sizes.norm_eps,
        "biased": config_json.biased(config, "attention_bias"),
    }
    attentions = (
        sizes.attention(rope if theta else None, qk_norm=False, window=window, gate="own", **options)
        for theta, window in zip(thetas, config_json.windows(config, config_json.window(config), usual), strict=True)
    )
    scale, cap = (
        config.positive("output_multiplier", 0.19611613513818404),
        config.positive("final_logit_softcapping", 20),
    )
    return _build(sizes, attentions, config.number("post_norm_eps", _POST_NORM_EPS), scale, cap)


def from_gguf(metadata: Metadata) -> Architecture:
    sizes, key = metadata.sizes(), "attention.sliding_window_pattern"
    usual = all_but_each(metadata.size(key) if isinstance(metadata.any(key, []), int) else 4, sizes.layers)
    slides = usual if isinstance(metadata.any(key, []), int) else metadata.flags(key, usual)
    # The converter gives the norms of q and k weights, and puts the scale of the scores into the first.
    rope, size = metadata.rope(sizes, interleaved=True), metadata.size("attention.sliding_window")
    attentions = (
        sizes.attention(rope if each else None, qk_norm=True, window=size if each else None, gate="own")
        for each in slides
    )
    cap = metadata.number("final_logit_softcapping", 0) or None
    return _build(sizes, attentions, _POST_NORM_EPS, metadata.positive("logit_scale"), cap)


def _build(
    sizes: Sizes, attentions: Iterable[Attention], post_eps: float, logit_scale: float, logit_cap: float | None
) -> Architecture:
    after = sizes._replace(norm_eps=post_eps)
    mlp = Branch(sizes.norm("mlp_norm"), sizes.mlp(), after.norm("post_mlp_norm"))
    layers = (
        Layer((Branch(sizes.norm("attention_norm"), attention, after.norm("post_attention_norm")), mlp))
        for attention in attentions
    )
    prelude, outer = _NormedEmbedding(sizes.norm_eps), sizes._replace(norm_offset=0.0)
    return outer.architecture(layers, prelude=prelude, logit_scale=logit_scale, logit_cap=logit_cap)


MUSE_GLIMMER = Family(
    "muse_glimmer_text",
    ("MuseGlimmerTextModel",),
    from_config,
    "muse-glimmer",
    from_gguf,
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
    },
    names=GEMMA_NAMES | {"attention_gate": Name("self_attn.gate_proj.weight", "attn_gate.weight")},
    wrapper=Wrapper("muse_glimmer", "MuseGlimmerForConditionalGeneration", ("vision_",), tied=False),
)
