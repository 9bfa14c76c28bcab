"""Nemotron 3: each layer is one block, of Mamba-2, attention without RoPE, an MLP or experts. MLPs have no gate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import wootz as wz
from wootz.core.arrays import Array
from wootz.llm.blocks.architecture import Architecture, Branch, Layer
from wootz.llm.blocks.block import Block, Pass, State
from wootz.llm.blocks.decay import Decay
from wootz.llm.blocks.experts import Experts, Router
from wootz.llm.blocks.mamba import Mamba
from wootz.llm.blocks.mlp import UngatedMlp
from wootz.llm.blocks.tensors import Declaration, Linear, Weights, matrix
from wootz.llm.formats.settings import Settings
from wootz.llm.models import config_json, recurrent
from wootz.llm.models.family import NAMES, Family, Name
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.models.recurrent import FULL, LINEAR
from wootz.llm.models.sizes import Sizes

_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def _squared_relu(x: Array, out: Array) -> Array:
    return wz.relu(x, squared=True, out=out)


@dataclass(frozen=True)
class _LatentExperts(Block):
    """These experts work on a narrower projection of x. The router and the shared expert see x itself."""

    router: Router
    experts: Experts  # of the narrower width
    shared: Block

    @property
    def projections(self) -> tuple[Linear, Linear]:
        width, latent = self.router.width, self.experts.router.width
        return matrix("latent_down", latent, width), matrix("latent_up", width, latent)

    def tensors(self) -> Iterator[Declaration]:
        yield from (*self.router.tensors(), *self.projections, self.experts.gate_up, self.experts.down)
        yield from self.shared.tensors()

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        down, up = self.projections
        latent = down(x, weights, run.buffer("latent", down.rows))
        mixed = self.experts.mix(latent, self.router(x, weights, run), weights, run)
        update = up(mixed, weights, run.buffer("latent update", up.rows))
        return wz.add(update, self.shared(x, weights, state, run), out=update)


def _experts(router: Router, inner_width: int, shared_width: int, latent_width: int) -> Block:
    shared = UngatedMlp(router.width, shared_width, _squared_relu, prefix="shared_")
    experts = Experts(replace(router, width=latent_width or router.width), inner_width, _squared_relu, gated=False)
    return _LatentExperts(router, experts, shared) if latent_width else replace(experts, shared=shared)


def from_config(config: Settings) -> Architecture:
    kinds = _layer_kinds(config)
    sizes = config_json.sizes(config.overridden({"num_hidden_layers": len(kinds)}))
    sizes = sizes._replace(norm_eps=config.number("layer_norm_epsilon", 1e-5))
    config.allow("mlp_hidden_act", "relu2")
    config.allow("mamba_hidden_act", "silu")
    config.ignore("partial_rotary_factor")  # it has no RoPE

    def spelled(older: str, key: str) -> str:
        return older if older in config else key

    recurrent.refuse_step_limit(config, spelled("mamba_dt_limit", "time_step_limit"))
    heads = config.size("mamba_num_heads", 128)
    mamba = Mamba(
        sizes.width,
        heads * config.size("mamba_head_dim", 64),
        Decay(heads, is_logarithm=True),
        groups=config.size(spelled("mamba_n_groups", "n_groups"), 8),
        state_size=config.size("ssm_state_size", 128),
        taps=config.size(spelled("mamba_d_conv", "conv_kernel"), 4),
        norm_eps=sizes.norm_eps,
        has_conv_bias=config.get(spelled("mamba_conv_bias", "use_conv_bias"), bool, True),
        biased=frozenset(("mixer_in", "mixer_out") if config.get("use_bias", bool, False) else ()),
    )
    return _build(sizes, kinds, mamba, _config_experts(config) if "moe" in kinds else None)


def _layer_kinds(config: Settings) -> list[str]:
    key = next((key for key in ("layers_block_type", "layer_types") if key in config), None)
    if key is None:
        pattern = config.get("hybrid_override_pattern", str, "ME*-")
        if not set(pattern) <= _LETTERS.keys():
            config.needs("hybrid_override_pattern", f"one of {''.join(_LETTERS)} for each layer", pattern)
        return [_LETTERS[letter] for letter in pattern]
    return recurrent.layer_kinds(config, key, config.get(key, list), recurrent.KINDS | {"mlp": "mlp", "moe": "moe"})


def _config_experts(config: Settings) -> Block:
    router = Router(
        config.size("hidden_size"),
        config.size("n_routed_experts", 8),
        config.size("num_experts_per_tok", 2),
        score="sigmoid",
        normalize=config.get("norm_topk_prob", bool, True),
        corrected=True,
        groups=config.size("n_group", 1),
        top_groups=config.size("topk_group", 1),
        scale=config.positive("routed_scaling_factor", 1),
    )
    widths = config.size("moe_intermediate_size", 7688), config.size("moe_shared_expert_intermediate_size", 7688)
    return _experts(router, *widths, config.size("moe_latent_size", 0, least=0))


def from_gguf(metadata: Metadata) -> Architecture:
    metadata.skip_prediction_layers()
    metadata.allow("rope.scaling.finetuned", False)  # which turns RoPE off
    metadata.ignore("rope.dimension_count", "rope.freq_base", "attention.layer_norm_epsilon")
    metadata.fill({"attention.layer_norm_rms_epsilon": metadata.number("attention.layer_norm_epsilon", 1e-5)})
    sizes, attends = recurrent.gguf_sizes(metadata)
    experts = _gguf_experts(metadata) if metadata.size("expert_count", 0, least=0) else None
    widths, mlp = recurrent.per_layer(metadata, "feed_forward_length"), "moe" if experts else "mlp"
    kinds = (FULL if each else mlp if width else LINEAR for each, width in zip(attends, widths, strict=True))
    return _build(sizes, kinds, recurrent.gguf_mamba(metadata, sizes), experts)


def _gguf_experts(metadata: Metadata) -> Block:
    metadata.ignore("expert_shared_count")  # their width is that of all
    router = metadata.router(
        score="sigmoid",
        normalize=metadata.get("expert_weights_norm", bool, False),
        corrected=True,
        groups=metadata.size("expert_group_count", 1),
        top_groups=metadata.size("expert_group_used_count", 1),
        scale=metadata.positive("expert_weights_scale", 1),
    )
    widths = metadata.size("expert_feed_forward_length"), metadata.size("expert_shared_feed_forward_length")
    return _experts(router, *widths, metadata.size("moe_latent_size", 0, least=0))


def _build(sizes: Sizes, kinds: Iterable[str], mamba: Mamba, experts: Block | None) -> Architecture:
    mlp = UngatedMlp(sizes.width, sizes.mlp_width, _squared_relu)
    blocks: dict[str, Block] = {LINEAR: mamba, FULL: sizes.attention(None), "mlp": mlp, "moe": experts or mlp}
    layers = [Layer((Branch(sizes.norm("attention_norm"), blocks[kind]),)) for kind in kinds]
    if not any(layer.state() for layer in layers):
        raise ValueError("needs a layer of attention or of Mamba, and has none")
    return sizes.architecture(layers)


_IN_MIXER = {
    **{role: f"{role}_proj.weight" for role in ("q", "k", "v", "o", "up", "down")},
    **{f"shared_{role}": f"shared_experts.{role}_proj.weight" for role in ("up", "down")},
    **{f"experts_{role}": f"experts.{role}_proj" for role in ("up", "down")},
    **{f"expert_{role}": f"experts.{{}}.{role}_proj.weight" for role in ("up", "down")},
    "router": "gate.weight",
    "score_correction": "gate.e_score_correction_bias",
}
NEMOTRON_H = Family(
    "nemotron_h",
    ("NemotronHForCausalLM",),
    from_config,
    "nemotron_h",
    from_gguf,
    defaults={"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096},
    names={
        **NAMES,
        **recurrent.names("mixer"),
        **{role: Name(f"mixer.{name}", NAMES[role].gguf) for role, name in _IN_MIXER.items()},
        "embedding": Name("model.embeddings.weight", "token_embd.weight"),
        "final_norm": Name("model.norm_f.weight", "output_norm.weight"),
        "attention_norm": Name("norm.weight", "attn_norm.weight"),
        "latent_down": Name("mixer.fc1_latent_proj.weight", "ffn_latent_down.weight"),
        "latent_up": Name("mixer.fc2_latent_proj.weight", "ffn_latent_up.weight"),
    },
    prediction_heads=("mtp.",),
)
NEMOTRON_H_MOE = NEMOTRON_H._replace(gguf_name="nemotron_h_moe")
