"""The families of models, a file each. `family.py` says what such a file gives."""

from wootz.llm.models import (
    gemma2,
    gemma3,
    gemma4,
    granite,
    granite_moe,
    llama,
    mistral,
    mistral3,
    phi3,
    qwen2,
    qwen3,
    qwen3_vl,
    smollm3,
)

FAMILIES = (
    llama.LLAMA,
    mistral.MISTRAL,
    mistral3.MINISTRAL3,
    qwen2.QWEN2,
    qwen3.QWEN3,
    qwen3_vl.QWEN3_VL,
    gemma2.GEMMA2,
    gemma3.GEMMA3,
    gemma4.GEMMA4,
    gemma4.GEMMA4_UNIFIED,
    granite.GRANITE,
    granite_moe.GRANITE_MOE,
    phi3.PHI3,
    smollm3.SMOLLM3,
)
