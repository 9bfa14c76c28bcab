"""A Llama checkpoint in one GGUF file."""

from pathlib import Path
from typing import Any

from wootz.core.arrays import HostArray
from wootz.core.errors import prefixed
from wootz.llm.checkpoint import FLOAT_TYPES, Checkpoint, Config, Tensor, as_vector, assign_roles
from wootz.llm.formats import gguf_file, gguf_tokenizer
from wootz.llm.formats.settings import Settings

NAMES = {
    "embedding": "token_embd.weight",
    "attention_norm": "blk.{}.attn_norm.weight",
    "q": "blk.{}.attn_q.weight",
    "k": "blk.{}.attn_k.weight",
    "v": "blk.{}.attn_v.weight",
    "o": "blk.{}.attn_output.weight",
    "mlp_norm": "blk.{}.ffn_norm.weight",
    "gate": "blk.{}.ffn_gate.weight",
    "up": "blk.{}.ffn_up.weight",
    "down": "blk.{}.ffn_down.weight",
    "final_norm": "output_norm.weight",
    "head": "output.weight",
}


def read(path: Path) -> Checkpoint:
    with prefixed(str(path)):
        metadata, stored = gguf_file.read(path)
        metadata.allow("split.count", 0, 1)
        metadata.get("general.architecture", str)
        metadata.allow("general.architecture", "llama")
        config = _config(metadata, stored)
        tensors = assign_roles(config, stored, NAMES, tied=True)
        tokenizer = gguf_tokenizer.read(metadata) or f"{path}: has no tokenizer"
        return Checkpoint(config, tensors, gguf_tokenizer.eos_ids(metadata), tokenizer)


def _config(metadata: Settings, stored: dict[str, Tensor]) -> Config:
    """Takes the tensor of RoPE divisors out of `stored`."""
    if NAMES["embedding"] not in stored:
        raise ValueError(f"has no tensor {NAMES['embedding']}")
    width, heads = metadata.size("llama.embedding_length"), metadata.size("llama.attention.head_count")
    head_dim = metadata.size("llama.attention.key_length", width // heads)
    max_context = metadata.size("llama.context_length")
    rope = _rope(metadata, max_context)
    config = Config(
        vocab_size=metadata.size("llama.vocab_size", stored[NAMES["embedding"]].shape[0]),
        width=width,
        mlp_width=metadata.size("llama.feed_forward_length"),
        layers=metadata.size("llama.block_count"),
        heads=heads,
        kv_heads=metadata.size("llama.attention.head_count_kv", heads),
        head_dim=head_dim,
        norm_eps=metadata.number("llama.attention.layer_norm_rms_epsilon"),
        max_context=max_context,
        rope=rope,
        rope_divisors=_divisors(stored.pop("rope_freqs.weight", None), head_dim, rope["rope_type"]),
        rope_interleaved=True,  # converters reorder the rows of q and k for it
    )
    metadata.allow("llama.attention.value_length", head_dim)
    metadata.allow("llama.rope.dimension_count", head_dim)
    metadata.allow("llama.attention.causal", True)
    metadata.allow("llama.expert_count", 0)
    metadata.allow("llama.expert_used_count", 0)
    metadata.refuse_others("llama.")
    return config


def _rope(metadata: Settings, max_context: int) -> dict[str, Any]:
    metadata.allow("llama.rope.scaling.type", "none", "linear", "yarn")
    metadata.allow("llama.rope.scaling.finetuned", False, True)
    kind = metadata.get("llama.rope.scaling.type", str, "linear")
    factor = metadata.number("llama.rope.scaling.factor", metadata.number("llama.rope.scale_linear", 1))
    original_context = metadata.size("llama.rope.scaling.original_context_length", max_context)
    return {
        "rope_theta": metadata.number("llama.rope.freq_base", 10000),
        "rope_type": "default" if kind == "none" or factor in (0, 1) else kind,
        "factor": factor,
        "original_max_position_embeddings": original_context,
    }


def _divisors(tensor: Tensor | None, head_dim: int, scaling: str) -> HostArray | None:
    if tensor is None:
        return None
    if scaling != "default":
        raise ValueError(f"tensor rope_freqs.weight together with {scaling} RoPE scaling is not supported")
    if tensor.shape != (head_dim // 2,) or tensor.type not in FLOAT_TYPES:
        raise ValueError(f"tensor rope_freqs.weight needs {head_dim // 2} floats, got shape {tensor.shape}")
    return as_vector(tensor)
