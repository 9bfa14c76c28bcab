"""Logits of small random models, against transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
from llm.samples import assert_close, oracle_logits, random_ids, random_llama, save

import wootz as wz
from wootz.dispatch import calls

IDS = random_ids(70)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def calls_of(function):
    """The op and arguments of each call that `function` makes. None is run."""
    seen = []

    def note(op, arguments, *_):
        seen.append((op.name, arguments))
        return arguments[-1]

    with calls.intercepted(note):
        function()
    return seen


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1},
        {"num_hidden_layers": 1},
        {"head_dim": 46, "hidden_size": 52, "intermediate_size": 75},
        {"tie_word_embeddings": True},
        {"rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
        {"rope_parameters": {"rope_type": "llama3", "original_max_position_embeddings": 64, **LLAMA3}},
        {"rope_parameters": {"rope_type": "yarn", "original_max_position_embeddings": 320, "factor": 4.0}},
    ],
    ids=str,
)
def test_logits_match_transformers(changes, tmp_path):
    llama = random_llama(**changes)
    model = wz.llm.load(save(llama, tmp_path), kv_dtype="float32")
    assert_close(model.logits(IDS), oracle_logits(llama, IDS))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_keep_their_type_and_values(dtype, tmp_path):
    model = wz.llm.load(save(random_llama().to(dtype), tmp_path), kv_dtype="float32")
    llama = random_llama()
    for parameter in llama.parameters():
        parameter.data = parameter.data.to(dtype).float()
    assert_close(model.logits(IDS), oracle_logits(llama, IDS))
    formats = {arguments[1].format for op, arguments in calls_of(lambda: model.logits(IDS)) if op == "linear"}
    assert formats == {str(dtype).removeprefix("torch.")}


@pytest.mark.parametrize(
    ("options", "activations", "cache", "share"),
    [
        ({}, "float32", "float16", 2**-8),
        ({"dtype": "float16"}, "float16", "float16", 2**-7),
        ({"dtype": torch.bfloat16, "kv_dtype": "bfloat16"}, "bfloat16", "bfloat16", 2**-4),
    ],
)
def test_types_of_activations_and_cache(options, activations, cache, share, llama, llama_folder):
    model = wz.llm.load(llama_folder, **options)
    q, k_cache, *_ = dict(calls_of(lambda: model.logits(IDS)))["paged_attention"]
    assert (q.dtype.name, k_cache.dtype.name) == (activations, cache)
    assert_close(model.logits(IDS), oracle_logits(llama, IDS), share)


def test_a_layer_has_four_products_and_one_rope_even_for_one_token(model):
    counts = Counter(op for op, _ in calls_of(lambda: model.logits([5])))
    assert (counts["linear"], counts["rope"]) == (2 * 4 + 1, 2)


def test_a_long_prompt_goes_in_chunks(llama, model):
    ids = random_ids(1030)
    passes = [len(arguments[1]) for op, arguments in calls_of(lambda: model.logits(ids)) if op == "embedding"]
    assert passes == [512, 512, 6]
    logits = model.logits(ids)
    assert_close(logits, oracle_logits(llama, ids))
    np.testing.assert_array_equal(model.sequence().feed(ids), logits[-1])


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "int4"])
def test_quantize_rounds_the_layers_and_keeps_embedding_and_head_at_8_bits(format, llama_folder, exact_products):
    model, llama = wz.llm.load(llama_folder, quantize=format.upper(), kv_dtype="float32"), random_llama()
    for name, parameter in llama.named_parameters():
        if parameter.ndim == 2:
            weight = wz.quantize(parameter.data, format if ".layers." in name else "q8_0")
            parameter.data = torch.from_numpy(wz.dequantize(weight))
    assert_close(model.logits(IDS), oracle_logits(llama, IDS))
    seen = calls_of(lambda: model.logits(IDS))
    formats = [weight.format for _, arguments in seen for weight in arguments if isinstance(weight, wz.Weight)]
    assert formats == ["q8_0", *[format] * 8, "q8_0"]
    assert exact_products == {"int8"}


def test_a_sequence_gives_the_same_logits_however_it_is_fed(llama, model):
    expected, sequence = oracle_logits(llama, IDS), model.sequence()
    assert_close(sequence.feed(IDS[:1]), expected[0])
    assert_close(sequence.feed(np.array(IDS[1:40])), expected[39])
    assert_close(sequence.feed(torch.tensor(IDS[40:60]), all_logits=True), expected[40:60])
    steps = [sequence.feed([token]) for token in IDS[60:]]  # across the end of a page
    assert_close(np.stack(steps), expected[60:])
    assert len(sequence) == len(IDS)


def test_truncate_forgets_and_sequences_are_independent(llama, model):
    first, second = model.sequence(), model.sequence()
    first.feed(IDS[:20] + random_ids(60, seed=1))
    second.feed(IDS[:30])
    first.truncate(20)
    assert len(first) == 20
    expected = oracle_logits(llama, IDS)
    assert_close(first.feed(IDS[20:21]), expected[20])
    assert_close(second.feed(IDS[30:31]), expected[30])
    first.truncate(0)
    assert_close(first.feed(IDS[:3]), expected[2])


def test_a_sequence_fills_its_context_and_survives_a_refusal(llama, llama_folder):
    model = wz.llm.load(llama_folder, max_context=10, kv_dtype="float32")
    sequence = model.sequence()
    sequence.feed(IDS[:9])
    with pytest.raises(ValueError, match="feed: the sequence needs to fit in the context of 10 tokens, got 11"):
        sequence.feed(IDS[9:11])
    with pytest.raises(ValueError, match="truncate: n needs to be from 0 to 9"):
        sequence.truncate(10)
    with pytest.raises(ValueError, match="feed: ids needs at least one token"):
        sequence.feed([])
    assert_close(sequence.feed(IDS[9:10]), oracle_logits(llama, IDS)[9])
    with pytest.raises(ValueError, match="logits: ids needs to fit in the context of 10 tokens, got 11"):
        model.logits(IDS[:11])


@pytest.mark.parametrize(
    ("ids", "error", "text"),
    [
        ([400], ValueError, "ids needs values from 0 to 399, the model's vocabulary, got 400"),
        ([3, -1], ValueError, "got -1"),
        ([[1, 2]], ValueError, r"ids needs shape \[T\], got \(1, 2\)"),
        ([1.0], TypeError, "ids needs to hold integers"),
        ("text", TypeError, "ids needs to be an array, got str"),
    ],
)
def test_bad_ids(ids, error, text, model):
    for function in (model.logits, model.decode, model.sequence().feed):
        with pytest.raises(error, match=text):
            function(ids)


def test_no_ids_give_no_logits(model):
    assert model.logits([]).shape == (0, 400)
