"""Every family from the file that llama.cpp's own converter writes, against transformers."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from llm.families import CASES, IDS, assert_same_logits, random_model, turn_experts
from llm.samples import edit_json, save
from sharing import converter_source

from wootz.bench import gguf_files

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each case, its file and its model."""
    source, root = converter_source(), tmp_path_factory.mktemp("converted")
    models = {name: random_model(name, **case.in_gguf) for name, case in CASES.items()}
    for name, model in models.items():
        path = save(model, root / name) / "config.json"
        if CASES[name].model_type == "phi3":
            # It looks for this key among the RoPE settings, where transformers puts it only with a scaling.
            config = json.loads(path.read_text())
            original = {"original_max_position_embeddings": config["original_max_position_embeddings"]}
            edit_json(path, rope_parameters=config["rope_parameters"] | original)
    turn_experts(root / "in qwen3_vl_moe")
    command = [sys.executable, Path(__file__).with_name("convert.py"), source, *(root / name for name in CASES)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: (root / name / "model.gguf", model) for name, model in models.items()}


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(name, converted):
    assert_same_logits(*converted[name])


def test_phi3_takes_its_short_factors_if_max_context_is_within_the_original(converted):
    assert_same_logits(*converted["phi3 with longrope"], IDS[:32], max_context=32)


def rewritten(path, target, keys, edit_tensors):
    """A copy of a file of floats. A key that is given as None is left out."""
    reader = gguf.GGUFReader(path)
    name = reader.fields["general.architecture"].contents()
    own = {
        key.removeprefix(f"{name}."): field.contents() for key, field in reader.fields.items() if key.startswith(name)
    }
    writer = gguf.GGUFWriter(target, name)
    for key, value in (own | keys).items():
        if value is not None:
            writer.add_key_value(f"{name}.{key}", value, gguf.GGUFValueType.get_type(value))
    for tensor, values in edit_tensors({tensor.name: tensor.data for tensor in reader.tensors}).items():
        writer.add_tensor(tensor, values)
    gguf_files.finish(writer)
    return target


def test_deepseek_as_it_was_converted_before_the_latent_cache(converted, tmp_path):
    def joined(tensors):
        for layer in range(2):
            keys, values = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
            tensors[f"blk.{layer}.attn_kv_b.weight"] = np.hstack([keys.swapaxes(1, 2), values]).reshape(-1, 32)
        return tensors

    keys = {"key_length": 32, "value_length": 20, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 4}
    path, model = converted["deepseek_v3"]
    keys = {f"attention.{key}": value for key, value in keys.items()}
    assert_same_logits(rewritten(path, tmp_path / "old.gguf", keys, joined), model, IDS[:20])


def test_glm_with_a_layer_that_guesses_further_tokens(converted, tmp_path):
    (path, model), extra = converted["glm4_moe"], {"blk.2.nextn.eh_proj.weight": np.ones((4, 8), np.float32)}
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    assert_same_logits(rewritten(path, tmp_path / "mtp.gguf", keys, lambda tensors: tensors | extra), model, IDS[:20])
