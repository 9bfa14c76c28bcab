"""A small random model of each family, with every feature in use and a window that the tests' prompts outgrow."""

import torch
import transformers
from llm.samples import TINY

WINDOW = 12
_LOCAL = {"sliding_window": WINDOW}
_QWEN = _LOCAL | {"use_sliding_window": True, "max_window_layers": 1}
_GEMMA = _LOCAL | {"head_dim": 32, "query_pre_attn_scalar": 20, "final_logit_softcapping": 4.0}
_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": _LOCAL | {"head_dim": 32},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 32, "attention_bias": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 7, "rope_parameters": _ROPES},
}


def random_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | {"pad_token_id": 0} | CONFIGS[family] | changes)
    return disturb(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval())


def disturb(model):
    """Moves norms, biases and scales away from the neutral values, at which a fault would not show."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("_proj_bias"):
            parameter.data.add_(torch.rand_like(parameter) - 0.5, alpha=1 if "norm" in name else 0.5)
        if name.endswith("A_log"):  # slow enough that a state remembers many tokens
            parameter.data.uniform_(-4, 0)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
        if name.endswith((".expert_bias", ".e_score_correction_bias")):
            buffer.uniform_(-0.2, 0.2)
    return model
