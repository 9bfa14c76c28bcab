"""Checkpoints as transformers saves them: their spellings, and what is wrong with them."""

import json
import re

import numpy as np
import pytest
from llm.samples import TEMPLATE, assert_close, edit_json, oracle_logits, random_ids, random_llama, save
from safetensors.numpy import load_file, save_file

import wootz as wz

IDS = random_ids(20)
CHAT = [{"role": "user", "content": "Hi"}]


def edit_tensors(folder, changes):
    """Set tensors, or with None remove them."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")


def assert_refused(folder, file, cause, error=ValueError):
    with pytest.raises(error, match=f"^{re.escape(str(folder / file))}: .*{cause}") as caught:
        wz.llm.load(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": ...},
        {"rope_theta": 50.0, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50}},
        {
            "head_dim": None,
            "hidden_act": ...,
            "attention_bias": None,
            "architectures": ...,
            "rms_norm_eps": ...,
        },
    ],
    ids=str,
)
def test_config_spellings_give_the_same_model(spelling, tmp_path):
    llama = random_llama(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0})
    edit_json(save(llama, tmp_path) / "config.json", **spelling)
    assert_close(wz.llm.load(tmp_path, kv_dtype="float32").logits(IDS), oracle_logits(llama, IDS))


@pytest.mark.parametrize("original", [{}, {"original_max_position_embeddings": 16}], ids=str)
def test_yarn_reaches_past_the_stated_context(original, tmp_path):
    yarn, ids = {"rope_type": "yarn", "factor": 4.0, **original}, random_ids(64)
    llama = random_llama(max_position_embeddings=16, rope_parameters=dict(yarn))
    edit_json(save(llama, tmp_path) / "config.json", rope_parameters=..., rope_scaling=yarn)
    assert_close(wz.llm.load(tmp_path, kv_dtype="float32", max_context=64).logits(ids), oracle_logits(llama, ids))
    assert wz.llm.load(tmp_path).max_context == 16
    with pytest.raises(ValueError, match="max_context needs to fit in the context of 64 tokens"):
        wz.llm.load(tmp_path, max_context=65)


@pytest.mark.parametrize("flag", [False, ...])
def test_a_missing_head_is_the_embedding_only_if_tied(flag, tmp_path):
    llama = random_llama(tie_word_embeddings=True)
    folder = save(llama, tmp_path)
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    assert_close(wz.llm.load(folder, kv_dtype="float32").logits(IDS), oracle_logits(llama, IDS))
    edit_json(folder / "config.json", tie_word_embeddings=flag)
    assert_refused(folder, "model.safetensors", "has no tensor lm_head.weight")


def test_shards(llama, model, tmp_path):
    folder = save(llama, tmp_path, max_shard_size="150KB")
    first, *others = sorted(folder.glob("*.safetensors"))
    assert others
    np.testing.assert_array_equal(wz.llm.load(folder, kv_dtype="float32").logits(IDS), model.logits(IDS))
    first.unlink()
    assert_refused(folder, "", f"has no file {first.name}", FileNotFoundError)
    edit_json(folder / "model.safetensors.index.json", weight_map={"x": "../model.safetensors"})
    assert_refused(folder, "model.safetensors.index.json", "needs names of files in the same folder")


def test_files_saved_on_windows_in_an_awkward_path(folder, model):
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=1), "utf-8-sig", newline="\r\n")
    moved = wz.llm.load(str(folder.rename(folder.with_name("mon modèle"))), kv_dtype="float32")
    assert moved.generate(CHAT, max_tokens=5, seed=0) == model.generate(CHAT, max_tokens=5, seed=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, r"model_type = 'gpt2' is not supported \(only 'llama' or 'mistral'"),
        ({"model_type": "gpt2", "quantization_config": {"quant_method": "hqq"}}, "'gpt2' is not supported; .*'hqq'"),
        ({"model_type": ...}, "has no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"sliding_window": 16}, "sliding_window = 16 is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config: quant_method = 'hqq'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "RoPE settings .* got 'dynamic'"),
        ({"hidden_size": ...}, "has no hidden_size"),
        ({"hidden_size": "64"}, "hidden_size needs to be an integer, got '64'"),
        ({"num_attention_heads": 0}, "num_attention_heads needs to be at least 1, got 0"),
        ({"num_key_value_heads": 3}, "needs a multiple of its 3 KV heads, got 4"),
        ({"rms_norm_eps": -1}, "rms_norm_eps needs to be a number of at least 0"),
        ({"eos_token_id": "</s>"}, "eos_token_id needs to be a token id or a list of them"),
    ],
    ids=str,
)
def test_a_config_that_cannot_run_is_refused(changes, cause, folder):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, "config.json", cause)


@pytest.mark.parametrize(("key", "layer"), [("attention_bias", "q_proj"), ("mlp_bias", "gate_proj")])
def test_a_stated_bias_has_to_be_there(key, layer, folder):
    edit_json(folder / "config.json", **{key: True})
    assert_refused(folder, "model.safetensors", f"has no tensor .*{layer}.bias")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.layers.1.mlp.up_proj.weight": None}, "has no tensor model.layers.1.mlp.up_proj.weight"),
        ({"model.norm.weight": np.ones(63, "f")}, r"model.norm.weight needs shape \(64,\) .* got \(63,\)"),
        ({"model.norm.weight": np.ones(64, "i1")}, "model.norm.weight needs type F32, F16 or BF16, got I8"),
        (
            {"model.layers.0.mlp.up_proj.bias": np.ones(96, "f")},
            "does not use: model.layers.0.mlp.up_proj.bias",
        ),
    ],
    ids=["missing", "shape", "type", "unused"],
)
def test_wrong_tensors_are_refused(changes, cause, folder):
    edit_tensors(folder, changes)
    assert_refused(folder, "model.safetensors", cause)


def test_quantizing_a_weight_that_is_not_finite_names_its_tensor(folder):
    edit_tensors(folder, {"model.layers.1.mlp.down_proj.weight": np.full((64, 96), np.nan, "f")})
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.down_proj\.weight: .*finite values, got nan"):
        wz.llm.load(folder, quantize="q4_0")


@pytest.mark.parametrize(
    "file",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
)
def test_a_file_cut_short_is_named(file, folder):
    data = (folder / file).read_bytes()
    (folder / file).write_bytes(data[: len(data) // 2])
    assert_refused(folder, file, "is not (a )?valid")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(file, folder):
    (folder / file).unlink()
    assert_refused(folder, "", f"has no file {file}", FileNotFoundError)


def test_ids_need_no_tokenizer_and_text_names_the_missing_file(folder, model):
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / file).unlink()
    bare = wz.llm.load(folder, kv_dtype="float32")
    np.testing.assert_array_equal(bare.logits(IDS), model.logits(IDS))
    with pytest.raises(FileNotFoundError, match=r"has no file tokenizer\.json"):
        bare.generate("Hi")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"device": "tpu"}, wz.UnsupportedError, "no backend runs on device 'tpu'"),
        ({"quantize": "q3"}, ValueError, "needs to be 'q8_0', 'q4_0' or 'int4', got 'q3'"),
        ({"dtype": "int8"}, TypeError, "dtype needs to be float32, float16 or bfloat16"),
        ({"kv_dtype": "float64"}, TypeError, "kv_dtype needs to be float32, float16, bfloat16 or int8"),
        ({"max_context": 0}, ValueError, "max_context needs to be at least 1"),
        ({"max_context": 1281}, ValueError, "max_context needs to fit in the context of 1280 tokens"),
    ],
)
def test_bad_options(options, error, text, llama_folder):
    with pytest.raises(error, match=f"^load: .*{text}"):
        wz.llm.load(llama_folder, **options)


def chat_text(folder):
    model = wz.llm.load(folder)
    return model.decode(model.encode(CHAT))


def test_each_place_of_a_chat_template(folder):
    assert chat_text(folder) == "<s>user: Hi</s><s>assistant:"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": f"1{TEMPLATE}"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert chat_text(folder) == "1<s>user: Hi</s><s>assistant:"
    (folder / "chat_template.jinja").write_text("  {% if true %}\n{{ messages | tojson }}<{% endif %}\n")
    assert chat_text(folder) == '[{"role": "user", "content": "Hi"}]<'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (..., "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "chat template failed: roles must alternate"),
        ("{% if %}", "chat template failed"),
        ("{{ messages.__class__.__mro__ }}", "chat template failed: .*unsafe"),
    ],
)
def test_a_chat_template_that_fails(template, cause, folder):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ValueError, match=cause):
        chat_text(folder)


def test_text_gets_the_tokenizers_start_and_a_chat_only_its_templates(folder):
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    processor = {"type": "TemplateProcessing", "single": [start, text], "pair": [], "special_tokens": special}
    truncation = {"max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", post_processor=processor, truncation=truncation)
    model = wz.llm.load(folder)
    assert model.decode(model.encode("Never cut short")) == "<s>Never cut short"
    assert chat_text(folder) == "<s>user: Hi</s><s>assistant:"
