"""GGUF models in several files, as the `gguf` package splits them."""

import re
import shutil

import gguf
import numpy as np
import pytest
from llm.samples import random_ids, split_gguf

import wootz as wz
from wootz.bench import gguf_files
from wootz.llm.loading.checkpoint import open_checkpoint

IDS = random_ids(9)


@pytest.fixture(scope="module")
def whole(llama_folder, tmp_path_factory):
    gguf_files.write(open_checkpoint(llama_folder), path := tmp_path_factory.mktemp("whole") / "model.gguf", "F32")
    return path


@pytest.fixture
def parts(whole, tmp_path):
    return split_gguf(whole, tmp_path / "model.gguf", split_max_tensors=8)


def assert_refused(source, culprit, cause):
    with pytest.raises(ValueError, match=f"^{re.escape(str(culprit))}: {cause}"):
        wz.llm.load(source)


@pytest.mark.parametrize("only_metadata_first", [False, True])
def test_any_part_gives_the_whole_model(only_metadata_first, whole, tmp_path, monkeypatch):
    parts = split_gguf(whole, tmp_path / "a.b-Q8.gguf", split_max_tensors=8, small_first_shard=only_metadata_first)
    assert len(parts) == 3 + only_metadata_first
    monkeypatch.chdir(tmp_path)
    expected = wz.llm.load(whole)
    for source in [*parts, parts[1].name]:
        model = wz.llm.load(source)
        np.testing.assert_array_equal(model.logits(IDS), expected.logits(IDS))
        assert (model.encode("Café"), model.eos_ids) == (expected.encode("Café"), expected.eos_ids)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [(b"gpt2", b"bert", "tokenizer.ggml.model = 'bert'"), (b"gpt-2", b"gpt-9", "tokenizer.ggml.pre = 'gpt-9'")],
)
def test_one_message_names_all_that_is_lacking_in_any_part(old, new, cause, whole, tmp_path):
    extra = {"token_embd.weight": (np.ones(8, "i2"), gguf.GGMLQuantizationType.I16), "last": (np.ones(8, "i8"), None)}
    first, *_ = split_gguf(whole, tmp_path / "model.gguf", extra, split_max_tensors=8)
    first.write_bytes(first.read_bytes().replace(b"llama", b"alpac", 1).replace(old, new, 1))
    assert_refused(first, first, f"general.architecture = 'alpac' is not supported; {cause} .*; .* I16, .* I64$")


def test_a_whole_file_may_have_the_name_of_a_part(whole, tmp_path):
    assert wz.llm.load(shutil.copy(whole, tmp_path / "merged-00001-of-00003.gguf")).vocab_size == 400


@pytest.mark.parametrize("missing", range(3))
def test_a_missing_part_is_named(missing, parts):
    parts[missing].unlink()
    with pytest.raises(FileNotFoundError, match=f"has no file {parts[missing].name}, which is part {missing + 1} of 3"):
        wz.llm.load(parts[missing - 1])


def test_a_part_that_is_cut_short_or_in_the_wrong_place_is_named(parts):
    parts[2].write_bytes(parts[2].read_bytes()[:-100])
    assert_refused(parts[0], parts[2], "is cut short")
    shutil.copy(parts[1], parts[2])
    assert_refused(parts[0], parts[2], "needs to be part 3 of 3, got part 2 of 3")


@pytest.mark.parametrize("name", ["model.gguf", "model-00001-of-00002.gguf", "model-00000-of-00003.gguf"])
def test_a_renamed_part_is_named(name, parts):
    renamed = parts[0].rename(parts[0].with_name(name))
    assert_refused(renamed, renamed, "is one of 3 parts, which need names that end as -00001-of-00003.gguf does")


@pytest.mark.parametrize(
    ("options", "culprit", "cause"),
    [
        ({"split_max_tensors": 6}, 2, "needs to be part 3 of 3, got part 3 of 4"),
        ({"split_max_tensors": 7}, 2, "does not go with model-00002-of-00003.gguf: both have tensor "),
        ({"split_max_tensors": 9}, 0, "needs parts of one split, with 21 tensors in all, got parts with 8, 8, 3"),
        ({"split_max_tensors": 8, "extra": {"more": (np.ones(8, "f"), None)}}, 2, "is part of a model of 22 tensors"),
    ],
)
def test_a_part_of_another_split_is_named(options, culprit, cause, whole, parts, tmp_path):
    split_gguf(whole, tmp_path / "other.gguf", **options)[2].replace(parts[2])
    assert_refused(parts[1], parts[culprit], cause)
