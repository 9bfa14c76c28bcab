"""`wootz.llm` on every family and kind of checkpoint, against transformers."""

import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from llm.samples import assert_close, edit_json, oracle_logits, random_ids, save
from safetensors.numpy import load_file, save_file
from stacks.families import CONFIGS, WINDOW, random_model

import wootz as wz
from wootz.bench.gguf_files import finish
from wootz.llm.loading.checkpoint import open_checkpoint

IDS = random_ids(5 * WINDOW)


def assert_same_logits(source, model):
    loaded, expected = wz.llm.load(source, kv_dtype="float32"), oracle_logits(model, IDS)
    assert_close(loaded.logits(IDS), expected)
    sequence = loaded.sequence()
    sequence.feed(IDS[:-8])
    assert_close(np.array([sequence.feed([token]) for token in IDS[-8:]]), expected[-8:])


@pytest.mark.parametrize("family", CONFIGS)
def test_sharded_safetensors(family, tmp_path):
    model = random_model(family)
    assert len(list(save(model, tmp_path, max_shard_size="100KB").glob("*.safetensors"))) > 1
    assert_same_logits(tmp_path, model)


def test_older_spellings_and_defaults(tmp_path):
    model = random_model(
        "gemma3_text",
        layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2 + ["sliding_attention"],
    )
    older = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0}
    gone = dict.fromkeys(("rope_parameters", "layer_types", "tie_word_embeddings"), ...)
    edit_json(save(model, tmp_path) / "config.json", **older, **gone, sliding_window_pattern=3)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "inner", "outer"),
    [
        ("llama", {"original_max_position_embeddings": 64}, {"original_max_position_embeddings": 512}),
        ("llama", {}, {"original_max_position_embeddings": 64}),
        ("gemma3_text", {}, {"original_max_position_embeddings": 64}),
        ("qwen2", {"original_max_position_embeddings": 64, "truncate": None}, {}),
    ],
    ids=str,
)
def test_rope_settings_rank_as_in_transformers(family, inner, outer, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0} | inner
    edit_json(save(random_model(family), tmp_path) / "config.json", rope_scaling=scaling, **outer)
    assert_same_logits(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(("stated", "window", "cap"), [(None, None, None), (..., 4096, 30)])
def test_a_null_turns_a_default_off(stated, window, cap, tmp_path):
    for family, key in (("mistral", "sliding_window"), ("gemma2", "final_logit_softcapping")):
        edit_json(save(random_model(family), tmp_path / family) / "config.json", **{key: stated})
    layers = open_checkpoint(tmp_path / "mistral").architecture.layers
    assert [layer.branches[0].block.window for layer in layers] == [window, window]
    assert open_checkpoint(tmp_path / "gemma2").architecture.logit_cap == cap


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("gemma2", "hidden_activation", "gelu"),
        ("qwen2", "layer_types", ["linear_attention", "full_attention"]),
        ("qwen2", "use_mrope", True),
        ("qwen3", "dual_chunk_attention_config", {"chunk_size": 8}),
        ("qwen3", "architectures", ["Qwen3ForSequenceClassification"]),
        ("mistral", "layer_types", ["full_attention", "sliding_attention"]),
        ("mistral", "attention_bias", True),
        ("mistral", "per_layer_config", {"1": {"sliding_window": 4}}),
        ("llama", "quantization_config", {"quant_method": "bitsandbytes"}),
        ("llama", "quantization_config", {"quant_method": "gptq", "bits": 8}),
        ("llama", "quantization_config", {"quant_method": "gptq", "checkpoint_format": "marlin"}),
        ("llama", "quantization_config", {"quant_method": "awq", "version": "GEMV"}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused(family, key, value, tmp_path):
    edit_json(save(random_model(family), tmp_path) / "config.json", **{key: value})
    with pytest.raises(ValueError, match=r"config\.json: .*(not supported|needs)"):
        wz.llm.load(tmp_path)


def write_gguf(model, path):
    """By the `gguf` package's tables of names, and llama.cpp's conventions."""
    config = model.config
    architecture = {"mistral": "llama", "gemma3_text": "gemma3"}.get(config.model_type, config.model_type)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, writer = gguf.get_tensor_name_map(number, config.num_hidden_layers), gguf.GGUFWriter(path, architecture)
    dim, is_gemma = model.model.layers[0].self_attn.head_dim, "gemma" in architecture
    for name, tensor in model.named_parameters():
        values = tensor.detach().numpy() + (is_gemma and "norm" in name)
        if architecture == "llama" and re.search("[qk]_proj", name):
            values = values.reshape(-1, 2, dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), values)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": dim,
        "value_length": dim,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": rope["rope_theta"],
        "rope_scaling_type": gguf.RopeScalingType.LINEAR if "factor" in rope else None,
        "rope_scaling_factor": rope.get("factor"),
        "tokenizer_model": "none",
    }
    for key in ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping"):
        settings[key] = getattr(config, key, None)
    for key, value in settings.items():
        if value is not None:
            getattr(writer, f"add_{key}")(value)
    finish(writer)
    return path


# What a GGUF file cannot say, or llama.cpp does not follow, stays at its usual value.
IN_GGUF = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False, "attention_bias": False},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {
        "query_pre_attn_scalar": 32,
        "rope_parameters": CONFIGS["gemma3_text"]["rope_parameters"] | {"sliding_attention": {"rope_type": "default"}},
    },
}


@pytest.mark.parametrize("family", CONFIGS)
def test_gguf(family, tmp_path):
    model = random_model(family, **IN_GGUF[family])
    assert_same_logits(write_gguf(model, tmp_path / "model.gguf"), model)


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_llama_cpp_reads_those_files_in_the_same_way(family, tmp_path):
    """That shows that they follow the real conventions."""
    pytest.importorskip("llama_cpp")
    from wootz.bench.models import llama

    model = random_model(family, **IN_GGUF[family])
    path = write_gguf(model, tmp_path / "model.gguf")
    theirs = llama.Context(llama.File(path), False, 1, 256).logits(IDS)
    assert_close(theirs, oracle_logits(model, IDS)[-1], share=0.02)


def words(nibbles, order=range(8)):
    """Eight along the last axis to an int32."""
    shifted = nibbles.reshape(*nibbles.shape[:-1], -1, 8)[..., list(order)].astype(np.uint32) << 4 * np.arange(
        8, dtype="u4"
    )
    return np.ascontiguousarray(shifted.sum(-1, dtype=np.uint32).view(np.int32))


@pytest.mark.parametrize("method", ["gptq", "gptq with act-order", "awq"])
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_gptq_and_awq(family, method, tmp_path, monkeypatch):
    linear, rng = wz.linear, np.random.default_rng(0)
    monkeypatch.setattr(wz, "linear", lambda *given, activations, **options: linear(*given, **options))
    model = random_model(family)
    tensors = load_file(save(model, tmp_path) / "model.safetensors")
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            rows, columns = tensors.pop(f"{name}.weight").shape
            codes, zeros = rng.integers(0, 16, (columns, rows)), rng.integers(7, 10, (columns // 32, rows))
            scales = rng.uniform(0.01, 0.04, zeros.shape).astype(np.float16)
            groups = (rng.permutation(columns) if "order" in method else np.arange(columns)).astype(np.int32) // 32
            layer.weight.data = torch.tensor(((codes - zeros[groups]) * scales[groups]).T, dtype=torch.float32)
            if method == "awq":
                parts = {
                    "qweight": words(codes, [0, 2, 4, 6, 1, 3, 5, 7]),
                    "qzeros": words(zeros, [0, 2, 4, 6, 1, 3, 5, 7]),
                }
            else:
                parts = {"qweight": words(codes.T).T.copy(), "qzeros": words(zeros - 1), "g_idx": groups}
                tensors.setdefault(f"{name}.bias", np.zeros(rows, np.float16))
            tensors |= {f"{name}.{part}": values for part, values in (parts | {"scales": scales}).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": method[:4], "bits": 4, "group_size": 32})
    assert_same_logits(tmp_path, model)

    del tensors["model.layers.1.mlp.up_proj.scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"has no tensor model\.layers\.1\.mlp\.up_proj\.scales"):
        wz.llm.load(tmp_path)
