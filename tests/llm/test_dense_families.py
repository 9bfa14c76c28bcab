"""Every family from a folder, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from llm.families import CASES, IDS, assert_same_logits, random_model
from llm.samples import assert_close, edit_json, oracle_logits, random_ids, save
from safetensors.torch import load_file, save_file

import wootz as wz
from wootz.dispatch import calls
from wootz.llm.formats.settings import Settings
from wootz.llm.loading.checkpoint import _text_model, open_checkpoint
from wootz.llm.models import FAMILIES


def edit_text_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    if "text_config" in config:
        text = config["text_config"] | changes
        changes = {"text_config": {key: value for key, value in text.items() if value is not ...}}
    edit_json(folder / "config.json", **changes)
    return folder


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def test_every_family_and_wrapper_has_a_case():
    tested = {(case.model_type, case.wrapper) for case in CASES.values()}
    assert tested >= {(family.model_type, family.wrapper and family.wrapper.model_type) for family in FAMILIES}


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(name, tmp_path):
    model = random_model(name)
    assert_same_logits(save(model, tmp_path, max_shard_size="200KB"), model)


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.wrapper and case.model_type != "mistral"]
)
def test_a_text_model_saved_alone(name, tmp_path):
    model = random_model(name)
    model.lm_head.weight = model.get_input_embeddings().weight
    edit_json(save(model.model.language_model, tmp_path) / "config.json", tie_word_embeddings=True)
    assert_same_logits(tmp_path, model, IDS[:20])


@pytest.mark.parametrize("model_type", dict.fromkeys(family.model_type for family in FAMILIES))
def test_a_key_that_is_left_out_has_the_default_of_transformers(model_type):
    def read(config):
        family, settings, _ = _text_model(Settings(config))
        return family.from_config(settings)

    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 12, "num_attention_heads": 32}
    least = sizes | {"model_type": model_type, "vocab_size": 262144}
    whole = transformers.AutoConfig.for_model(**least).to_json_string(use_diff=False)
    ours, theirs = read(least), read(json.loads(whole))
    for layers in zip(ours.layers, theirs.layers, strict=True):
        first, second = (layer.branches[0].block for layer in layers)
        assert vars(first) | {"rope": None} == vars(second) | {"rope": None}
        np.testing.assert_array_equal(
            *(getattr(block, "rope", None) and block.rope.tables(9) for block in (first, second))
        )
        assert layers[0].branches[1:] == layers[1].branches[1:]
    assert vars(ours) | {"layers": None} == vars(theirs) | {"layers": None}


@pytest.mark.parametrize("owner", ["language_model.model.", "model.language_model."])
def test_towers_are_skipped_unread_under_any_owner(owner, tmp_path):
    model = random_model("in gemma3")
    text = {owner + name: tensor for name, tensor in model.model.language_model.state_dict().items()}
    tower = {"vision_tower.steps": torch.zeros(3, dtype=torch.int64)}  # of a type that we would refuse
    edit_tensors(save(model, tmp_path), lambda _: text | tower)
    assert_same_logits(tmp_path, model, IDS[:20])

    homes = dict.fromkeys(text, "text.safetensors") | dict.fromkeys(tower, "absent.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "text.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_same_logits(tmp_path, model, IDS[:20])


def test_gemma4_as_it_was_first_published(tmp_path):
    """Its config had no per_layer_config, and its layers that share a cache still had their own k and v."""
    model = random_model("gemma4 small", attention_k_eq_v=True, num_global_key_value_heads=1)
    edit_text_config(save(model, tmp_path), per_layer_config=..., global_head_dim=32, num_global_key_value_heads=1)
    unread = {f"model.layers.4.self_attn.{name}.weight": torch.ones(3) for name in ("k_proj", "v_proj", "k_norm")}
    edit_tensors(tmp_path, lambda tensors: tensors | unread)
    assert_same_logits(tmp_path, model)


def test_a_prompt_skips_the_layers_that_keep_nothing(tmp_path):
    model, rows = wz.llm.load(save(random_model("gemma4 small"), tmp_path)), []

    def note(op, arguments, *others):
        if op.name == "paged_attention":
            rows.append(len(arguments[0]))
        with calls.intercepted(None):
            return calls.run(op, arguments, *others)

    with calls.intercepted(note):
        model.sequence().feed(random_ids(520))
    assert rows == [512] * 3 + [8] * 3 + [1] * 3


@pytest.mark.parametrize("name", ["gemma4 small", "gemma4 large", "ministral3"])
def test_a_batch_gives_each_prompt_its_own_text(name, tmp_path):
    model = wz.llm.load(save(random_model(name), tmp_path))
    prompts, options = ["Once upon a time", "x", "steel " * 150], {"max_tokens": 6, "temperature": 2.0, "seed": 1}
    assert model.generate(prompts, **options) == [model.generate(prompt, **options) for prompt in prompts]


@pytest.mark.parametrize("spelling", ["longrope", "su", "yarn"])
def test_phi3_takes_its_short_factors_if_max_context_is_within_the_original(spelling, tmp_path):
    model = random_model("phi3 with longrope")
    factors = {key: model.config.rope_parameters[key] for key in ("short_factor", "long_factor")}
    older = {"rope_scaling": {"type": spelling, **factors}, "rope_parameters": ..., "partial_rotary_factor": 0.75}
    edit_text_config(save(model, tmp_path), **older)
    assert_same_logits(tmp_path, model, IDS[:32], max_context=32)
    assert_close(
        wz.llm.load(tmp_path, kv_dtype="float32", max_context=33).logits(IDS[:33]), oracle_logits(model, IDS[:33])
    )


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("in gemma4", {"enable_moe_block": True}, "has no text_config.num_experts"),
        ("gemma4 small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all' is not"),
        ("gemma4 small", {"vocab_size_per_layer_input": 10}, "vocab_size_per_layer_input = 10 is not supported"),
        ("gemma4 small", {"num_kv_shared_layers": 5}, "layer 1 needs an earlier layer of its kind"),
        ("gemma4 small", {"num_kv_shared_layers": 6}, "num_kv_shared_layers needs to be at most 5"),
        ("gemma4 small", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip in per_layer_config is not"),
        ("gemma4 small", {"per_layer_config": {"6": {"head_dim": 32}}}, r"per_layer_config\.6 = .* is not supported"),
        ("gemma4 large", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping = 5.0 is not supported"),
        ("in gemma3", {"final_logit_softcapping": 4.0}, "text_config.final_logit_softcapping = 4.0 is not"),
        ("in gemma3", {"hidden_size": ...}, "has no text_config.hidden_size"),
        ("in mistral3", {"model_type": "mistral4"}, "text_config.model_type = 'mistral4' is not supported"),
        ("in qwen3_vl", {"sliding_window": 4}, "text_config.sliding_window = 4 is not supported"),
        ("ministral3", {"rope_parameters": {"rope_theta": 100.0}}, "has no llama_4_scaling_beta"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 1.5}}, "partial_rotary_factor needs to be at most 1"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, "short_factor needs a number for each of 8 pairs"),
        ("phi3", {"attention_bias": True}, "attention_bias = True is not supported"),
        ("granite", {"logits_scaling": 0}, "logits_scaling needs to be above 0"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers needs true or false for each of 4 layers"),
    ],
    ids=str,
)
def test_a_setting_that_we_would_not_follow_is_refused_by_name(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"^[^\n]*config\.json: [^\n]*{cause}[^\n]*$"):
        open_checkpoint(edit_text_config(save(random_model(name), tmp_path), **changes))


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("model.adapter.weight", "does not use: model.adapter.weight"),
        ("norm.weight", "has two tensors for one place: .*norm.weight"),
    ],
)
def test_a_tensor_beside_the_towers_is_refused_by_name(extra, cause, tmp_path):
    edit_tensors(save(random_model("in qwen3_vl"), tmp_path), lambda tensors: tensors | {extra: torch.ones(64)})
    with pytest.raises(ValueError, match=cause):
        open_checkpoint(tmp_path)
