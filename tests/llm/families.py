"""A small random checkpoint of each kind that the runner takes, with every feature of its family in use."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import transformers
from llm.samples import TINY, assert_close, mean_kl, oracle_logits, random_ids
from stacks.families import CONFIGS, WINDOW, disturb

import wootz as wz

IDS = random_ids(70)  # past the windows, the original contexts and the first page


class Case(NamedTuple):
    model_type: str
    config: dict
    in_gguf: Mapping = {}  # changes to what a GGUF file cannot say
    wrapper: str | None = None
    wrapper_config: Mapping = {}


_FACTORS = np.random.default_rng(0).uniform(1, 4, (2, 6)).tolist()
_PHI3 = {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "longrope", "short_factor": _FACTORS[0], "long_factor": _FACTORS[1]},
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 80.0, "original_max_position_embeddings": 16}
_YARN |= {"beta_fast": 2.0, "beta_slow": 0.5, "mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3}
_MINISTRAL3 = {"head_dim": 32, "rope_parameters": _YARN}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_SMOLLM3 = {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0], "use_sliding_window": True, "mlp_bias": True}
_QWEN3_VL = {"head_dim": 32, "rope_parameters": {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
_GEMMA3_IN_GGUF = {"query_pre_attn_scalar": 32}
_GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "sliding_window": WINDOW,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 4.0,
}
_GEMMA4_SMALL = _GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": TINY["vocab_size"]}
_GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_SIGLIP = {"vision_config": _TOWER | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}
_PIXTRAL = {"vision_config": _TOWER | {"image_size": 8, "patch_size": 4, "head_dim": 16}, "image_token_index": 0}
_QWEN_TOWER = {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8}

CASES = {
    "llama": Case("llama", CONFIGS["llama"]),
    "mistral": Case("mistral", CONFIGS["mistral"], {"sliding_window": None}),
    "qwen2": Case("qwen2", CONFIGS["qwen2"], {"use_sliding_window": False}),
    "qwen3": Case("qwen3", CONFIGS["qwen3"], {"use_sliding_window": False}),
    "gemma2": Case("gemma2", CONFIGS["gemma2"], {"query_pre_attn_scalar": 32}),
    "gemma3_text": Case("gemma3_text", CONFIGS["gemma3_text"], _GEMMA3_IN_GGUF),
    "smollm3": Case("smollm3", _SMOLLM3 | {"sliding_window": WINDOW}, {"use_sliding_window": False}),
    "granite": Case("granite", _GRANITE | {"attention_bias": True}),
    "granitemoe": Case("granitemoe", _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}),
    "phi3": Case("phi3", {"sliding_window": WINDOW}),
    "phi3 with longrope": Case("phi3", _PHI3),
    "ministral3": Case("ministral3", _MINISTRAL3 | {"sliding_window": WINDOW}, {"sliding_window": None}),
    "gemma4 small": Case("gemma4_text", _GEMMA4_SMALL),
    "gemma4 large": Case("gemma4_text", _GEMMA4_LARGE | {"hidden_size_per_layer_input": 0}),
    "in gemma3": Case(
        "gemma3_text", CONFIGS["gemma3_text"] | {"final_logit_softcapping": None}, _GEMMA3_IN_GGUF, "gemma3", _SIGLIP
    ),
    "in mistral3": Case(
        "mistral", {"head_dim": 32, "sliding_window": None}, {}, "mistral3", _PIXTRAL | {"tie_word_embeddings": False}
    ),
    "ministral3 in mistral3": Case("ministral3", _MINISTRAL3, {}, "mistral3", _PIXTRAL),
    "in qwen3_vl": Case("qwen3_vl_text", _QWEN3_VL, {}, "qwen3_vl", {"vision_config": _TOWER | _QWEN_TOWER}),
    "in gemma4": Case("gemma4_text", _GEMMA4_SMALL, {}, "gemma4", {"vision_config": _GEMMA4_TOWER}),
    "in gemma4_unified": Case("gemma4_unified_text", _GEMMA4_LARGE, {}, "gemma4_unified"),
}


def random_model(name, **changes):
    case = CASES[name]
    settings = copy.deepcopy(TINY | {"pad_token_id": 0} | case.config | changes)  # transformers writes into them
    config, kind = transformers.AutoConfig.for_model(case.model_type, **settings), transformers.AutoModelForCausalLM
    if case.wrapper:
        config = transformers.AutoConfig.for_model(
            case.wrapper, text_config=config, **copy.deepcopy(case.wrapper_config)
        )
        kind = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    return disturb(kind.from_config(config, attn_implementation="eager").eval())


def assert_same_logits(source, model, ids=IDS, **options):
    """In one pass, after a prompt, and token by token."""
    loaded = wz.llm.load(source, dtype="float32", kv_dtype="float32", **options)
    expected, sequence = oracle_logits(model, ids), loaded.sequence()
    assert_close(sequence.feed(ids), expected[-1])
    sequence.truncate(0)
    for logits in (loaded.logits(ids), np.array([sequence.feed([token]) for token in ids])):
        assert_close(logits, expected)
        assert mean_kl(expected, logits) < 1e-6
