"""What a sequence keeps: through copies and interrupts, and for a kind of block that the engine has never seen."""

import copy
import gc
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from interrupts import interrupt_each_line
from llm.samples import assert_close, random_ids
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.llm.blocks.architecture import Branch, Layer
from wootz.llm.blocks.block import Block, Recurrent

IDS = random_ids(70)
WAYS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
each_way = pytest.mark.parametrize("duplicate", WAYS.values(), ids=WAYS)


class RunningSum(Block):
    """Gives the sum of a sequence's inputs so far. A token that it takes in twice would show for ever."""

    def tensors(self):
        return ()

    def state(self):
        return {"sum": Recurrent((1, 1, 64))}

    def __call__(self, x, weights, state, run):
        batch, sums, out = run.batch, state["sum"], run.buffer("update", 64)
        sequences = batch.sequences if batch.q_lens is None else batch.sequences.repeat(batch.q_lens)
        for token in range(run.tokens):
            row, own = out[token : token + 1], sequences[token : token + 1]
            wz.add(wz.embedding(sums.reshape(-1, 64), own, out=row), x[token : token + 1], out=row)
            wz.write_kv(row[:, None], row[:, None], sums, np.empty_like(sums), own)
        return out


@pytest.fixture(scope="module")
def hybrid(model):
    """The Llama of the other tests, with a recurrent layer after its first."""
    decoder = model._decoder
    first, second = decoder.architecture.layers
    layers = (first, Layer((Branch(None, RunningSum(), scale=0.1),)), second)
    weights = decoder.weights._replace(layers=[decoder.weights.layers[0], {}, decoder.weights.layers[1]])
    changed = replace(decoder, architecture=replace(decoder.architecture, layers=layers), weights=weights)
    return wz.llm.Model(changed, model._tokenizer, frozenset())


@pytest.fixture(params=["model", "hybrid"])
def either(request):
    return request.getfixturevalue(request.param)


def test_recurrent_state_follows_a_sequence_through_cuts_and_truncation(hybrid, model):
    expected, sequence = hybrid.logits(IDS[:20]), hybrid.sequence()
    assert np.abs(expected - model.logits(IDS[:20])).max() > 1
    sequence.feed(IDS[:10])
    assert_close(np.array([sequence.feed([token]) for token in IDS[10:20]]), expected[10:])
    for length in (12, 0):
        sequence.truncate(length)
        assert_close(sequence.feed(IDS[length : length + 1]), expected[length])


def test_recurrent_state_follows_a_prompt_through_a_batch_that_shrinks(hybrid):
    prompts, options = [IDS[:9], IDS[20:25], IDS[30:37]], {"max_tokens": 8, "temperature": 0, "speculate": False}
    alone = [copy.copy(hybrid).generate(prompt, **options) for prompt in prompts]
    stop = alone[0][2:4]  # so that the first leaves early
    assert hybrid.generate(prompts, stop=stop, **options) == [text.partition(stop)[0] for text in alone]


@each_way
def test_a_copy_of_a_sequence_stands_alone(either, duplicate):
    original = either.sequence()
    original.feed(IDS[:65]), original.feed(IDS[65:66])  # the latter records a graph
    twin, expected = duplicate(original), original.feed(IDS[66:67])
    original.truncate(0), original.feed(IDS[::-1])
    del original
    gc.collect(0)
    assert len(twin) == 66
    assert_array_equal(twin.feed(IDS[66:67]), expected)
    assert_array_equal(duplicate(either.sequence()).feed(IDS[:5]), either.sequence().feed(IDS[:5]))


@each_way
def test_a_copy_of_a_model_gives_the_same_text(model, duplicate):
    chat, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 5, "seed": 1}
    assert duplicate(model).generate(chat, **options) == model.generate(chat, **options)


def test_a_pickled_model_with_an_int8_cache_runs_in_another_process(llama_folder, tmp_path, run_python):
    model, file = wz.llm.load(llama_folder, kv_dtype="int8"), tmp_path / "model.pickle"
    file.write_bytes(pickle.dumps(model))
    script = f"import pickle; print(pickle.load(open({str(file)!r}, 'rb')).sequence().feed([1]).tobytes().hex())"
    assert run_python(script) == model.sequence().feed([1]).tobytes().hex()


@each_way
def test_a_stream_refuses_to_be_copied(model, duplicate):
    with pytest.raises(TypeError, match="Stream cannot be copied or pickled"):
        duplicate(model.stream("Hi"))


def test_every_public_class_is_decided():
    assert {name for name in wz.llm.__all__ if name.istitle()} == {"Completion", "Model", "Sequence", "Stream"}


@pytest.mark.parametrize("count", [1, 3])
def test_an_interrupted_feed_leaves_the_sequence_as_it_was(either, count):
    expected, sequences = either.logits(IDS)[64], []

    def feed():
        sequences[-1].feed(IDS[:count])  # which takes a new page

    start = either.sequence()
    start.feed(IDS[:64])
    sequences.append(copy.copy(start))
    for place in interrupt_each_line(feed, within=["llm"], visits=1):
        assert len(sequences[-1]) == 64, place
        assert_close(sequences[-1].feed(IDS[64:65]), expected)
        sequences[-1] = copy.copy(start)
    assert len(sequences[-1]) == 64 + count


def test_an_interrupted_stream_never_goes_on_with_other_text(model):
    options = {"max_tokens": 3, "temperature": 0}
    expected, streams, text = model.generate("Hi", **options), [], []

    def read():
        text.clear()
        streams[:] = [None]
        streams[0] = model.stream("Hi", **options)
        for piece in streams[0]:
            text.append(piece)

    for place in interrupt_each_line(read, within=["llm.stream", "llm.generation", "llm.text.transcript"]):
        rest = "".join(streams[0] or "")
        assert not rest or "".join(text) + rest == expected, place
    assert "".join(text) == expected


def test_a_steady_decode_step_allocates_no_array(model):
    generation = model._generation([IDS[:5]] * 4, 300, temperature=0.8, top_p=0.9, repetition_penalty=1.1)
    generation.step(), generation.step()
    tracemalloc.start()
    try:
        for _ in range(100):
            before = tracemalloc.get_traced_memory()[0]
            tracemalloc.reset_peak()
            generation.step()
            assert tracemalloc.get_traced_memory()[1] - before < 16_000  # lists of ids, and NumPy's indexing
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.int64])
def test_numpy_integers_count_as_python_ones(kind, model, llama_folder):
    prompt = "steel " * 40
    assert len(model.encode(prompt)) > 127 - 100
    expected = model.generate(prompt, max_tokens=100, temperature=0)
    assert model.generate(prompt, max_tokens=kind(100), temperature=0) == expected
    assert "".join(model.stream(prompt, max_tokens=kind(100), temperature=0)) == expected
    assert wz.llm.load(llama_folder, max_context=kind(127)).logits(IDS).shape == (70, 400)
    sequence = model.sequence()
    sequence.feed(IDS * 2), sequence.truncate(kind(127)), sequence.feed(IDS * 2)
    assert len(sequence) == 267
