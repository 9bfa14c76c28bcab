"""How each family of models differs from Llama."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    name: str  # as in transformers' classes
    gguf: str  # its architecture there
    is_gemma: bool = False  # GELU, a scaled embedding, norms that add 1 to their weight, and a norm after each block
    qk_norm: bool = False
    biases: tuple[str, ...] = ()  # that it always has
    bias_settings: tuple[str, ...] = ()  # that may give it more
    windows: str = ""  # which layers may slide: "all", "late" ones, or "most", which is all but each `period`th
    period: int = 0
    defaults: Mapping[str, Any] = {}  # of transformers, for the keys that a config.json leaves out


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "query_pre_attn_scalar": 256}
_GEMMA |= {"tie_word_embeddings": True}

# By `model_type`.
FAMILIES = {
    "llama": Family("Llama", "llama", bias_settings=("attention_bias", "mlp_bias")),
    "mistral": Family(
        "Mistral",
        "llama",
        windows="all",
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": Family("Qwen2", "qwen2", biases=("q", "k", "v"), windows="late", defaults=_QWEN),
    "qwen3": Family(
        "Qwen3",
        "qwen3",
        qk_norm=True,
        bias_settings=("attention_bias",),
        windows="late",
        defaults=_QWEN | {"head_dim": 128},
    ),
    "gemma2": Family(
        "Gemma2",
        "gemma2",
        is_gemma=True,
        bias_settings=("attention_bias",),
        windows="most",
        period=2,
        defaults=_GEMMA
        | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    ),
    "gemma3_text": Family(
        "Gemma3",
        "gemma3",
        is_gemma=True,
        qk_norm=True,
        bias_settings=("attention_bias",),
        windows="most",
        period=6,
        defaults=_GEMMA | {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    ),
}
