"""Models with recurrent layers: going back in a sequence, and their files as they are published."""

import math

import pytest
import torch
from llm.families import IDS, assert_same_logits, random_model
from llm.samples import edit_json, random_ids, save
from llm.test_dense_families import edit_tensors, edit_text_config
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.llm.formats.settings import Settings
from wootz.llm.loading.checkpoint import open_checkpoint
from wootz.llm.models.gguf_metadata import Metadata

LONG = random_ids(1200)


@pytest.fixture(scope="module", params=["qwen3_5", "granite 4 h"])
def hybrid(request, tmp_path_factory):
    return wz.llm.load(save(random_model(request.param), tmp_path_factory.mktemp("hybrid")))


def test_truncate_goes_back_to_a_snapshot_and_keeps_the_bits(hybrid, passes):
    expected, sequence = hybrid.logits(LONG), hybrid.sequence()
    sequence.feed(LONG[:1100])
    for token in LONG[1100:1190]:
        sequence.feed([token])
    # It has snapshots from the prompt's second pass on, at 512, 1024, 1100 and 1164. Each return makes another.
    for length, computed in ((1170, [6]), (1110, [10]), (1111, [1]), (1030, [6]), (100, [100]), (0, [])):
        sequence.truncate(length)
        passes.clear()
        assert_array_equal(sequence.feed(LONG[length : length + 2]), expected[length + 1])
        assert passes == [*computed, 2]


def test_a_snapshot_of_forgotten_tokens_is_not_used(hybrid):
    sequence, other = hybrid.sequence(), LONG[:50] + LONG[600:900]
    sequence.feed(LONG[:100]), sequence.feed(LONG[100:200]), sequence.feed(LONG[200:300])
    sequence.truncate(50), sequence.feed(other[50:]), sequence.truncate(210)
    assert_array_equal(sequence.feed(other[210:211]), hybrid.logits(other[:211])[-1])


def test_a_batch_gives_each_prompt_its_own_text(hybrid):
    prompts, options = ["Once upon a time", "x", "steel " * 150], {"max_tokens": 6, "temperature": 2.0, "seed": 1}
    assert hybrid.generate(prompts, **options) == [hybrid.generate(prompt, **options) for prompt in prompts]


def test_a_prediction_head_is_skipped(tmp_path):
    model = random_model("qwen3_5")
    edit_tensors(save(model, tmp_path), lambda tensors: tensors | {"mtp.fc.weight": torch.ones(3)})
    assert_same_logits(tmp_path, model, IDS[:8])


def test_a_gguf_files_prediction_layers_are_skipped():
    keys = {"x.block_count": 3, "x.nextn_predict_layers": 1, "x.attention.recurrent_layers": [True, False, False]}
    metadata = Metadata(Settings(keys), "x", dict.fromkeys(["blk.1.attn_q.weight", "blk.2.nextn.eh_proj.weight"]))
    metadata.skip_prediction_layers()
    assert (metadata.layers, list(metadata.tensors)) == (2, ["blk.1.attn_q.weight"])
    assert metadata.flags("attention.recurrent_layers", [False] * 2) == [True, False]
    metadata.refuse_unasked()


def test_nemotron_as_it_was_published(tmp_path):
    model = random_model("nemotron_h")
    older = {"layers_block_type": ..., "hybrid_override_pattern": "M-*M", "time_step_limit": [0.0, math.inf]}
    edit_json(save(model, tmp_path) / "config.json", **older)
    edit_tensors(tmp_path, lambda tensors: {name.replace("model.", "backbone."): x for name, x in tensors.items()})
    assert_same_logits(tmp_path, model, IDS[:8])


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_5", {"linear_num_value_heads": 5}, "needs a multiple of its 2 linear key heads, got 5"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "layer_types needs 'linear_attention' or"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate = False is not supported"),
        ("granite 4 h", {"time_step_limit": [0.1, 1]}, r"time_step_limit = \[0.1, 1\] is not supported"),
        ("granite 4 h", {"mamba_n_groups": 3}, "needs a multiple of its 3 Mamba groups"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act = 'gelu' is not supported"),
        ("nemotron_h", {"layers_block_type": ["mlp"]}, "needs a layer of attention or of Mamba"),
        ("in muse_glimmer", {"layer_rope_theta": [5, 0]}, "layer_rope_theta needs 0 or the model's rope_theta"),
    ],
    ids=str,
)
def test_a_setting_that_we_would_not_follow_is_refused_by_name(name, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"config\.json: [^\n]*{cause}"):
        open_checkpoint(edit_text_config(save(random_model(name), tmp_path), **changes))
