"""A checkpoint in one GGUF file."""

from pathlib import Path
from typing import Any

from wootz.core.arrays import HostArray
from wootz.llm.checkpoint import (
    FLOAT_TYPES,
    MATRICES,
    MAX_CONTEXT,
    MAX_LAYERS,
    Checkpoint,
    Config,
    Tensor,
    as_vector,
    assign_roles,
    with_biases,
)
from wootz.llm.errors import naming
from wootz.llm.families import FAMILIES, Family
from wootz.llm.formats import gguf_file
from wootz.llm.formats.settings import Settings
from wootz.llm.text import from_gguf
from wootz.llm.text.tokenizer import Origin

NAMES = {
    "embedding": "token_embd.weight",
    "attention_norm": "blk.{}.attn_norm.weight",
    "q": "blk.{}.attn_q.weight",
    "k": "blk.{}.attn_k.weight",
    "v": "blk.{}.attn_v.weight",
    "o": "blk.{}.attn_output.weight",
    "q_norm": "blk.{}.attn_q_norm.weight",
    "k_norm": "blk.{}.attn_k_norm.weight",
    "post_attention_norm": "blk.{}.post_attention_norm.weight",
    "post_mlp_norm": "blk.{}.post_ffw_norm.weight",
    "mlp_norm": "blk.{}.ffn_norm.weight",
    "gate": "blk.{}.ffn_gate.weight",
    "up": "blk.{}.ffn_up.weight",
    "down": "blk.{}.ffn_down.weight",
    "final_norm": "output_norm.weight",
    "head": "output.weight",
}
_FAMILIES = {family.gguf: family for family in reversed(FAMILIES.values())}  # Mistral's files say "llama"
# A file does not state Gemma's attention scale. The 27B models, known by their depth, have another than the usual.
_SCALED_BY_WIDTH = {("gemma2", 46), ("gemma3", 62)}


def read(path: Path) -> Checkpoint:
    with naming(path):
        metadata, stored = gguf_file.read(path)
        metadata.allow("split.count", 0, 1)
        metadata.allow("general.architecture", *sorted(_FAMILIES))
        config = _config(metadata, _FAMILIES[metadata.get("general.architecture", str)], stored)
        tensors = assign_roles(config, stored, NAMES, tied=True)
        origin = Origin(str(path), str(path), config.vocab_size)
        tokenizer = from_gguf.read(metadata, origin) or f"{path}: has no tokenizer"
        return Checkpoint(config, tensors, from_gguf.eos_ids(metadata), tokenizer)


def _config(metadata: Settings, family: Family, stored: dict[str, Tensor]) -> Config:
    """Takes the tensor of RoPE divisors out of `stored`."""
    if NAMES["embedding"] not in stored:
        raise ValueError(f"has no tensor {NAMES['embedding']}")
    own, names = family.gguf, with_biases(NAMES)
    layers = metadata.size(f"{own}.block_count", most=MAX_LAYERS)
    width, heads = metadata.size(f"{own}.embedding_length"), metadata.size(f"{own}.attention.head_count")
    head_dim = metadata.size(f"{own}.attention.key_length", width // heads)
    max_context = metadata.size(f"{own}.context_length", most=MAX_CONTEXT)
    rope = _rope(metadata, own, max_context)
    config = Config(
        vocab_size=metadata.size(f"{own}.vocab_size", stored[NAMES["embedding"]].shape[0]),
        width=width,
        mlp_width=metadata.size(f"{own}.feed_forward_length"),
        layers=layers,
        heads=heads,
        kv_heads=metadata.size(f"{own}.attention.head_count_kv", heads),
        head_dim=head_dim,
        norm_eps=metadata.number(f"{own}.attention.layer_norm_rms_epsilon"),
        max_context=max_context,
        rope=rope,
        rope_divisors=_divisors(stored.pop("rope_freqs.weight", None), head_dim, rope["rope_type"]),
        rope_interleaved=own == "llama",  # converters reorder its rows of q and k for that
        local_rope={"rope_theta": _theta(metadata, f"{own}.rope.freq_base_swa")} if own == "gemma3" else None,
        windows=_windows(metadata, family, layers),
        biases=frozenset(
            role for role in MATRICES if role in family.biases or names[f"{role}_bias"].format(0) in stored
        ),
        qk_norm=family.qk_norm,
        is_gemma=family.is_gemma,  # whose norms are stored with the 1 added
        attention_scale=(width / heads) ** -0.5 if (own, layers) in _SCALED_BY_WIDTH else None,
        attention_cap=_cap(metadata, family, "attn_logit_softcapping") if own == "gemma2" else None,
        logit_cap=_cap(metadata, family, "final_logit_softcapping") if family.is_gemma else None,
    )
    metadata.allow(f"{own}.attention.value_length", head_dim)
    metadata.allow(f"{own}.rope.dimension_count", head_dim)
    metadata.allow(f"{own}.attention.causal", True)
    metadata.allow(f"{own}.expert_count", 0)
    metadata.allow(f"{own}.expert_used_count", 0)
    metadata.refuse_others(f"{own}.")
    return config


def _cap(metadata: Settings, family: Family, key: str) -> float | None:
    return metadata.number(f"{family.gguf}.{key}", family.defaults.get(key, 0)) or None


def _windows(metadata: Settings, family: Family, layers: int) -> tuple[int | None, ...]:
    key = f"{family.gguf}.attention.sliding_window"
    if family.windows == "late":  # no key says from which layer on, so a window is refused
        return (None,) * layers
    window = metadata.size(key) if key in metadata.values else 4096 if family.gguf == "gemma2" else None
    if not family.period:
        return (window,) * layers
    period = metadata.size(f"{key}_pattern", family.period)
    return tuple(window if (layer + 1) % period else None for layer in range(layers))


def _rope(metadata: Settings, own: str, max_context: int) -> dict[str, Any]:
    metadata.allow(f"{own}.rope.scaling.type", "none", "linear", "yarn")
    metadata.allow(f"{own}.rope.scaling.finetuned", False, True)
    kind = metadata.get(f"{own}.rope.scaling.type", str, "linear")
    factor = metadata.number(f"{own}.rope.scaling.factor", metadata.number(f"{own}.rope.scale_linear", 1))
    original_context = metadata.size(f"{own}.rope.scaling.original_context_length", max_context)
    return {
        "rope_theta": _theta(metadata, f"{own}.rope.freq_base"),
        "rope_type": "default" if kind == "none" or factor in (0, 1) else kind,
        "factor": factor,
        "original_max_position_embeddings": original_context,
    }


def _theta(metadata: Settings, key: str) -> float:
    if not (theta := metadata.number(key, 10000)):
        raise ValueError(f"{key} needs to be above 0, got 0")
    return theta


def _divisors(tensor: Tensor | None, head_dim: int, scaling: str) -> HostArray | None:
    if tensor is None:
        return None
    if scaling != "default":
        raise ValueError(f"tensor rope_freqs.weight together with {scaling} RoPE scaling is not supported")
    if tensor.shape != (head_dim // 2,) or tensor.type not in FLOAT_TYPES:
        raise ValueError(f"tensor rope_freqs.weight needs {head_dim // 2} floats, got shape {tensor.shape}")
    if not ((divisors := as_vector(tensor)) > 0).all():
        raise ValueError(f"tensor rope_freqs.weight needs values above 0, got {divisors.min()}")
    return divisors
