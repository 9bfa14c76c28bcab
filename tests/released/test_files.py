"""Files that the release wrote open today, whole and with the same values."""

import json
import pickle

import numpy as np
import pytest
import torch
from llm.samples import assert_close

import wootz as wz
from wootz.bench.results import Run
from wootz.cli import main


@pytest.fixture(scope="module", params=["in_release", "in_later_release"])
def folder(request, tmp_path_factory):
    request.getfixturevalue(request.param)("write_files.py", folder := tmp_path_factory.mktemp("files"))
    return folder


def test_a_pickled_weight_of_each_format(folder):
    saved = pickle.loads((folder / "weights.pickle").read_bytes())
    assert len({format for _, format, _ in saved}) == 14
    for weight, format, values in saved:
        assert (weight.format, weight.shape) == (format, values.shape)
        np.testing.assert_array_equal(wz.dequantize(weight), values, strict=True)
        np.testing.assert_array_equal(wz.embedding(weight, np.arange(len(values)), out_dtype="float32"), values)


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_saved_patched_model(folder, family, quantize):
    model, ids, expected = torch.load(folder / f"{family}-{quantize}.pt", weights_only=False)
    assert model.model.layers[0].mlp.up_proj.packed.format == (quantize or "float32")
    with wz.use_backend("reference"):  # as in the release's run, activations are not rounded to 8 bits
        assert_close(model(ids, attention_mask=ids != 0).logits.numpy(), expected.numpy())
        assert model.generate(ids, attention_mask=ids != 0, min_new_tokens=2, max_new_tokens=2).shape == (2, 14)


def is_within(old, new):
    """Whether `new` holds all that `old` does. Its dicts may have more keys."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.slow
def test_a_saved_benchmark_run(in_release, tmp_path, capsys):
    path, filters = tmp_path / "run.json", "--op rms_norm --rows 1 --shape 960 --type float32 --peer torch --rounds 2"
    in_release("-m", "wootz", "bench", *filters.split(), "--save", path)
    saved = json.loads(path.read_text())
    del saved["verdicts"]  # they are not read back, but follow from the measurements and today's targets
    assert set(saved["measurements"][-1]["times"]) == {"wootz", "torch"}
    assert is_within(saved, json.loads(Run.load(path).as_json()))

    load = "bench", "--load", str(path), "--markdown"
    lines = in_release("-m", "wootz", *load).decode().splitlines()
    [row] = [line for line in lines if line.startswith("| rms_norm, 960") and "±" in line]
    assert main(list(load)) == 0
    assert row in capsys.readouterr().out
