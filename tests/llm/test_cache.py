"""The KV cache: the same logits for any cut, windows that stop growing, and int8."""

import copy
import itertools

import numpy as np
import pytest
from interrupts import interrupt_each_line
from llm.families import CASES, random_model
from llm.samples import assert_close, mean_kl, oracle_logits, random_ids, save
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.dispatch import calls
from wootz.llm.engine.scoring import score
from wootz.llm.engine.state import CHUNK, PAGE, state_bytes

IDS = random_ids(1270)  # twice what a window keeps
WAYS = {"float": {}, "quantized": {"quantize": "q4_0", "kv_dtype": "int8"}}


def assert_same_for_any_cut(model, ids, rng):
    whole, sequence = model.logits(ids), model.sequence()
    assert np.isfinite(whole).all()
    while (start := len(sequence)) < len(ids):
        end, all_logits = start + int(rng.choice([1, 1, 1, 2, 5, 8, 30, len(ids) // 3])), bool(rng.integers(2))
        logits = sequence.feed(ids[start:end], all_logits=all_logits)
        assert_array_equal(logits, whole[start:end] if all_logits else whole[start:end][-1])
    lengths = rng.integers(len(ids) // 2, len(ids), 4).tolist()  # together they are cut where no one alone would be
    others = [[token, *ids[1:length]] for token, length in enumerate(lengths)]  # which share no page
    batch = model.complete(
        others, max_tokens=1, logit_bias=dict.fromkeys(model.eos_ids, -np.inf), logprobs=model.vocab_size
    )
    for prompt, completion in zip(others[1:], batch[1:], strict=True):
        expected = score(model.sequence().feed(prompt), 0, model.vocab_size).top
        assert completion.top_logprobs == [expected]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.wrapper])
def test_every_familys_logits_have_the_same_bits_for_any_cut(name, tmp_path):
    folder, rng = save(random_model(name), tmp_path), np.random.default_rng(len(name))
    is_latent = "kv_lora_rank" in CASES[name].config  # which takes no int8 cache
    for options in WAYS.values():
        model = wz.llm.load(folder, **options | ({"kv_dtype": "float16"} if is_latent else {}))
        assert_same_for_any_cut(model, IDS[:300], rng)


@pytest.fixture(scope="module")
def gemma():
    """It has layers with a window and without, and later ones of each kind read an earlier one's cache."""
    return random_model("gemma4 small", sliding_window=65)  # a page and a token


@pytest.fixture(scope="module")
def gemma_folder(gemma, tmp_path_factory):
    return save(gemma, tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="module", params=["float16", "int8"])
def windowed(request, gemma_folder):
    model = wz.llm.load(gemma_folder, kv_dtype=request.param)
    return model, model.logits(IDS)


def test_a_sliding_window_gives_the_logits_of_transformers(gemma, gemma_folder):
    assert_close(wz.llm.load(gemma_folder, kv_dtype="float32").logits(IDS), oracle_logits(gemma, IDS), 1e-3)


def test_a_sliding_window_gives_the_same_bits_for_any_cut(windowed):
    assert_same_for_any_cut(windowed[0], IDS, np.random.default_rng(0))


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
def test_the_memory_of_a_window_stops_growing(kv_dtype, tmp_path):
    model = wz.llm.load(save(random_model("mistral", max_position_embeddings=64_000), tmp_path), kv_dtype=kv_dtype)
    sequence, sizes = model.sequence(), []
    for count in (64, 1200, 1200):
        sequence.feed(IDS[:count])
        [(pool, arrays)] = sequence._relatives.runner.storage.arrays.items()
        sizes.append(sum(array[: pool.extent].nbytes for array in arrays.values()))
    assert sizes[0] < sizes[1] == sizes[2] <= state_bytes(model._decoder, 64_000)


@pytest.mark.parametrize("length", [0, 30, 703, 704, 1269])
def test_truncate_goes_back_any_distance_and_computes_again_only_if_it_must(windowed, length, passes):
    sequence, expected = windowed[0].sequence(), windowed[1]
    sequence.feed(IDS)
    sequence.truncate(length)
    passes.clear()
    assert_array_equal(sequence.feed(IDS[length : length + 1]), expected[length])
    assert sum(passes) == (1 if length >= (len(IDS) - CHUNK) // PAGE * PAGE else length + 1)


def test_short_steps_back_add_up_in_a_copy_too(windowed):
    sequence, expected = windowed[0].sequence(), windowed[1]
    sequence.feed(IDS)
    for length in (1000, 700, 400):
        sequence.truncate(length)
        sequence = copy.copy(sequence)
        assert_array_equal(sequence.feed(IDS[length : length + 2]), expected[length + 1])


def test_a_feed_that_is_interrupted_after_overwriting_the_window_leaves_the_sequence_as_it_was(gemma_folder):
    model = wz.llm.load(gemma_folder)
    start = model.sequence()
    start.feed(IDS[:70])
    expected, sequences = copy.copy(start).feed(IDS[70:71]), [copy.copy(start)]
    for place in interrupt_each_line(lambda: sequences[0].feed(IDS[:600]), within=["llm.sequence"], visits=1):
        assert len(sequences[0]) == 70, place
        assert_array_equal(sequences[0].feed(IDS[70:71]), expected)
        sequences[0] = copy.copy(start)
    assert len(sequences[0]) == 670


def test_a_few_tokens_with_all_their_logits_are_a_replay(model):
    sequence, expected, eager = model.sequence(), model.logits(IDS[:15]), []
    first = sequence.feed(IDS[:5], all_logits=True)
    with calls.intercepted(lambda *call: eager.append(call)):
        later = [sequence.feed(IDS[start : start + 5], all_logits=True) for start in (5, 10)]
    assert not eager
    assert_array_equal(list(itertools.chain(first, *later)), expected)


@pytest.mark.parametrize("name", ["llama", "phi3 with longrope", "gemma4 small"])
def test_an_int8_cache_stays_close_to_floats(name, tmp_path):
    folder = save(random_model(name), tmp_path)
    exact, coarse = (wz.llm.load(folder, kv_dtype=kind).logits(IDS[:200]) for kind in ("float32", "int8"))
    assert 0 < mean_kl(exact, coarse) < 2e-3
