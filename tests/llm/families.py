"""A small random checkpoint of each kind that the runner takes, with every feature of its family in use."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import transformers
from llm.samples import TINY, assert_close, mean_kl, oracle_logits, random_ids
from safetensors.torch import load_file, save_file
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

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "attention_bias": True,
}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 48}
_QWEN3_NEXT = _QWEN3_5_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
_LFM2_MOE = _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}
_GRANITE_4 = _GRANITE | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
_GRANITE_4 |= {"shared_intermediate_size": 48, "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_GRANITE_4_WIDER = {"mamba_n_groups": 2, "mamba_proj_bias": True, "position_embedding_type": "rope"}
_NEMOTRON = {"num_hidden_layers": 4, "head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 2}
_NEMOTRON |= {"ssm_state_size": 8, "chunk_size": 16}
_NEMOTRON_MOE = _NEMOTRON | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 8, "routed_scaling_factor": 2.5}
_NEMOTRON_MOE |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48}
_MUSE = {"head_dim": 32, "sliding_window": WINDOW, "final_logit_softcapping": 4.0, "qk_scale_factor": 1.7}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 40}
_GPT_OSS = _LOCAL_EXPERTS | {"head_dim": 32, "sliding_window": WINDOW, "swiglu_alpha": 1.3, "swiglu_limit": 1.0}
_GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
_GLM |= {"moe_intermediate_size": 40, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "attention_bias": True}
_LATENT = _GLM | {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24}
_LATENT |= {"v_head_dim": 20, "num_key_value_heads": 4}
_DEEPSEEK_YARN = {key: value for key, value in _YARN.items() if key != "llama_4_scaling_beta"} | {"mscale": 0.7}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_SIGLIP = {"vision_config": _TOWER | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}
_PIXTRAL = {"vision_config": _TOWER | {"image_size": 8, "patch_size": 4, "head_dim": 16}, "image_token_index": 0}
_QWEN_TOWER = {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8}
_QWEN3_5_TOWER = {
    "vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
}
_MUSE_TOWER = {"vision_config": _TOWER | {"patch_size": 2}, "out_hidden_size": 64, "projector_hidden_size": 16}

CASES = {
    "llama": Case("llama", CONFIGS["llama"]),
    "mistral": Case("mistral", CONFIGS["mistral"], {"sliding_window": None}),
    "qwen2": Case("qwen2", CONFIGS["qwen2"], {"use_sliding_window": False}),
    "qwen3": Case("qwen3", CONFIGS["qwen3"], {"use_sliding_window": False}),
    "gemma2": Case("gemma2", CONFIGS["gemma2"], {"query_pre_attn_scalar": 32}),
    "gemma3_text": Case("gemma3_text", CONFIGS["gemma3_text"], _GEMMA3_IN_GGUF),
    "smollm3": Case("smollm3", _SMOLLM3 | {"sliding_window": WINDOW}, {"use_sliding_window": False}),
    "granite": Case("granite", _GRANITE | {"attention_bias": True}),
    "granitemoe": Case("granitemoe", _GRANITE | _LOCAL_EXPERTS),
    "mixtral": Case("mixtral", _LOCAL_EXPERTS | {"sliding_window": WINDOW}, {"sliding_window": None}),
    "qwen3_moe": Case(
        "qwen3_moe",
        _QWEN_EXPERTS | {"use_sliding_window": True, "sliding_window": WINDOW},
        {"use_sliding_window": False, "norm_topk_prob": True, "mlp_only_layers": []},
    ),
    "gpt_oss": Case("gpt_oss", _GPT_OSS, {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}),
    "glm4_moe": Case("glm4_moe", _GLM | {"head_dim": 32, "use_qk_norm": True}),
    "glm4_moe_lite": Case(
        "glm4_moe_lite",
        _LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
        {"rope_interleave": True},
    ),
    "deepseek_v3": Case("deepseek_v3", _LATENT | {"rope_parameters": _DEEPSEEK_YARN}),
    "gemma4 with experts": Case("gemma4_text", _GEMMA4_LARGE | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "phi3": Case("phi3", {"sliding_window": WINDOW}),
    "phi3 with longrope": Case("phi3", _PHI3),
    "ministral3": Case("ministral3", _MINISTRAL3 | {"sliding_window": WINDOW}, {"sliding_window": None}),
    "gemma4 small": Case("gemma4_text", _GEMMA4_SMALL),
    "gemma4 large": Case("gemma4_text", _GEMMA4_LARGE | {"hidden_size_per_layer_input": 0}),
    "qwen3_5": Case("qwen3_5_text", _QWEN3_5),
    "qwen3_next": Case("qwen3_next", _QWEN3_NEXT, {"mlp_only_layers": [], "norm_topk_prob": True}),
    "lfm2": Case("lfm2", _LFM2 | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.1}, {"conv_bias": False}),
    "lfm2_moe": Case("lfm2_moe", _LFM2_MOE, {"routed_scaling_factor": 1.0, "conv_bias": False}),
    "granite 4 h": Case("granitemoehybrid", _GRANITE_4 | _NO_EXPERTS),
    "granite 4 h with experts": Case(
        "granitemoehybrid", _GRANITE_4 | _GRANITE_4_WIDER, {"position_embedding_type": "nope"}
    ),
    "granite 4": Case(
        "granitemoehybrid",
        _GRANITE_4 | _NO_EXPERTS | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "nemotron_h": Case("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron_h with experts": Case("nemotron_h", _NEMOTRON_MOE | {"n_group": 2, "topk_group": 1}),
    "nemotron_h with latent experts": Case("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 32}),
    "in qwen3_5": Case("qwen3_5_text", _QWEN3_5, {}, "qwen3_5", _QWEN3_5_TOWER),
    "in qwen3_5_moe": Case("qwen3_5_moe_text", _QWEN3_5_MOE, {}, "qwen3_5_moe", _QWEN3_5_TOWER),
    "in muse_glimmer": Case("muse_glimmer_text", _MUSE, {}, "muse_glimmer", _MUSE_TOWER),
    "in gemma3": Case(
        "gemma3_text", CONFIGS["gemma3_text"] | {"final_logit_softcapping": None}, _GEMMA3_IN_GGUF, "gemma3", _SIGLIP
    ),
    "in mistral3": Case(
        "mistral", {"head_dim": 32, "sliding_window": None}, {}, "mistral3", _PIXTRAL | {"tie_word_embeddings": False}
    ),
    "ministral3 in mistral3": Case("ministral3", _MINISTRAL3, {}, "mistral3", _PIXTRAL),
    "in qwen3_vl": Case("qwen3_vl_text", _QWEN3_VL, {}, "qwen3_vl", {"vision_config": _TOWER | _QWEN_TOWER}),
    "in qwen3_vl_moe": Case(
        "qwen3_vl_moe_text",
        _QWEN3_VL | _QWEN_EXPERTS,
        {"mlp_only_layers": []},
        "qwen3_vl_moe",
        {"vision_config": _TOWER | _QWEN_TOWER},
    ),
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


def turn_experts(folder):
    """Stores Qwen3-VL's experts as `[E, K, N]`, as they were published. transformers saves them as it holds them."""
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors.items()}, path)
    return folder


def assert_same_logits(source, model, ids=IDS, **options):
    """In one pass, after a prompt, after going back, and token by token."""
    loaded = wz.llm.load(source, dtype="float32", kv_dtype="float32", **options)
    expected, sequence = oracle_logits(model, ids), loaded.sequence()
    assert_close(sequence.feed(ids), expected[-1])
    sequence.truncate(half := len(ids) // 2)
    assert_close(sequence.feed(ids[half : half + 1]), expected[half])
    sequence.truncate(0)
    for logits in (loaded.logits(ids), np.array([sequence.feed([token]) for token in ids])):
        assert_close(logits, expected)
        assert mean_kl(expected, logits) < 1e-6
