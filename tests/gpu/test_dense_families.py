"""Every family on each GPU backend, against transformers."""

import copy

import numpy as np
import pytest
from llm.families import CASES, IDS, random_model
from llm.samples import assert_close, mean_kl, oracle_logits, save

import wootz as wz

# A wrapper changes only how files are read, which is the same for every device.
NAMES = [name for name, case in CASES.items() if not case.wrapper] + ["in qwen3_vl", "in muse_glimmer"]


@pytest.mark.parametrize("name", NAMES)
def test_logits_match_transformers(device, name, tmp_path):
    model, ids = random_model(name), IDS[:36]
    sequence = wz.llm.load(save(model, tmp_path), device=device, dtype="float32", kv_dtype="float32").sequence()
    logits = np.array([sequence.feed(ids[:34]), sequence.feed(ids[34:35]), sequence.feed(ids[35:])])
    expected = oracle_logits(model, ids)[33:]
    assert_close(logits, expected)
    assert mean_kl(expected, logits) < 1e-6


def test_gemma4_with_its_published_head_sizes_in_the_default_types(device, tmp_path):
    model = random_model("gemma4 small", head_dim=256, global_head_dim=512, num_attention_heads=2)
    for name, parameter in model.named_parameters():
        if "q_norm" in name:  # with scores as small as a trained model's, 16 bits are enough
            parameter.data /= 16
    sequence = wz.llm.load(save(model, tmp_path), device=device).sequence()
    logits = np.array([sequence.feed(IDS[:20]), sequence.feed(IDS[20:21])])
    assert_close(logits, oracle_logits(model, IDS[:21])[19:], share=2**-3)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_sequence_stands_alone(device, folder, duplicate):
    ids = [token % 200 for token in IDS]
    original = wz.llm.load(folder, device=device).sequence()
    original.feed(ids[:5]), original.feed(ids[5:6])
    twin, expected = duplicate(original), original.feed(ids[6:7])
    original.truncate(0), original.feed(ids[10:20])
    np.testing.assert_array_equal(twin.feed(ids[6:7]), expected)
