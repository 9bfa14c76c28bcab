"""`complete`, what changes the logits before a draw, and the options of `load` that go with the engine."""

import json
import math
import re
import sys

import numpy as np
import pytest
import torch
from llm.samples import edit_json, letters, oracle_logits, random_ids, random_llama, reciting_llama, save
from numpy.testing import assert_allclose, assert_array_equal

import wootz as wz
from wootz.backends import shelter
from wootz.llm.engine.estimates import Costs
from wootz.llm.engine.scoring import score
from wootz.llm.generation import completions
from wootz.llm.options import Options

IDS = random_ids(40)
SCHEMA = {
    "type": "object",
    "properties": {"metal": {"enum": ["iron", "stål"]}, "grams": {"type": "integer", "minimum": 1, "maximum": 99}},
    "required": ["metal", "grams"],
    "additionalProperties": False,
}


def test_a_completion_says_what_was_drawn_and_why_it_ended(tmp_path):
    model = wz.llm.load(save(reciting_llama([*letters("Abcd"), 2]), tmp_path))
    assert model.complete("xA", temperature=0) == wz.llm.Completion("bcd", letters("bcd"), "stop", 2, 0)
    assert model.complete([letters("xA"), np.array(letters("yb"))], temperature=0, max_tokens=2) == [
        wz.llm.Completion("bc", letters("bc"), "length", 2, 1),
        wz.llm.Completion("cd", letters("cd"), "length", 2, 0),
    ]
    assert model.complete("A", temperature=0, stop="c") == wz.llm.Completion("b", letters("bc"), "stop", 1, 0)
    assert model.complete("A", max_tokens=0, logprobs=1) == wz.llm.Completion("", [], "length", 1, 0, [], [])


def test_token_ids_are_a_prompt_and_need_no_tokenizer(model, folder):
    ids, options = model.encode("Once upon"), {"max_tokens": 5, "seed": 1}
    expected = model.complete("Once upon", **options)
    assert model.encode(torch.tensor(ids)) == ids
    assert model.generate(ids, **options) == "".join(model.stream(tuple(ids), **options)) == expected.text
    (folder / "tokenizer.json").unlink()
    bare = wz.llm.load(folder, kv_dtype="float32")
    assert bare.complete(ids, **options).ids == expected.ids
    with pytest.raises(FileNotFoundError):
        bare.generate(ids)


def test_log_probabilities_are_those_of_transformers_whatever_changes_the_draw(model, llama):
    options = {"temperature": 3, "top_k": 5, "logit_bias": {7: 3}, "frequency_penalty": 1, "seed": 0}
    completion = model.complete(IDS, max_tokens=12, logprobs=3, **options)
    logits = oracle_logits(llama, IDS + completion.ids)[len(IDS) - 1 : -1]
    expected = torch.from_numpy(logits).log_softmax(-1)
    assert_allclose(completion.logprobs, expected[range(12), completion.ids], atol=1e-4)
    assert [list(top) for top in completion.top_logprobs] == expected.topk(3).indices.tolist()
    assert_allclose([list(top.values()) for top in completion.top_logprobs], expected.topk(3).values, atol=1e-4)


def test_scores_rank_ties_and_nan_as_argmax_does():
    third = -math.log(3)
    logprob, top = score(np.array([np.nan, 5, -np.inf, 5, 5], np.float32), 0, 2)
    assert (logprob, list(top.items())) == (-math.inf, [(1, pytest.approx(third)), (3, pytest.approx(third))])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 5, 5, 5]),
        ({"presence_penalty": 150}, [5, 6, 5, 5]),
        ({"frequency_penalty": 70}, [5, 5, 6, 5]),
        ({"presence_penalty": 1000}, [5, 6, 7, 5]),
    ],
)
def test_the_penalties_count_the_new_tokens_after_the_bias(options, expected, model):
    bias = {5: 2000, 6: 1900, 7: 1700}
    assert model.complete([5, 6], max_tokens=4, temperature=0, logit_bias=bias, **options).ids == expected


@pytest.mark.parametrize("speculate", [False, True])
def test_an_answer_follows_its_schema(speculate, model):
    answers = model.complete(["a"] * 6, json_schema=SCHEMA, seed=list(range(6)), speculate=speculate)
    values = [json.loads(answer.text) for answer in answers]
    assert {answer.finish_reason for answer in answers} == {"stop"}
    assert all(list(value) == ["metal", "grams"] and 1 <= value["grams"] <= 99 for value in values)
    assert {value["metal"] for value in values} == {"iron", "stål"}
    assert answers[3].text == "".join(model.stream("a", json_schema=SCHEMA, seed=3, speculate=not speculate))


def test_a_lark_grammar_may_name_special_tokens(model):
    generations = model._start(["a"], Options(grammar='start: <[1]> "yes"'), {})
    assert completions(model._engine(), generations)[0].text == "<s>yes"


@pytest.mark.parametrize(
    ("schema", "error", "text"),
    [
        ('{"type": "object"}', TypeError, "needs to be a dict"),
        ({"const": {1, 2}}, ValueError, "needs to be JSON"),
        ({"type": "array", "uniqueItems": True}, ValueError, "is not supported: .*uniqueItems"),
        ({"type": "string", "format": "colour"}, ValueError, "is not supported: .*colour"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, ValueError, "is not supported: .*minimum"),
        ({"$ref": "#/missing"}, ValueError, "is not supported: .*missing"),
    ],
    ids=str,
)
def test_a_schema_that_cannot_be_followed_is_refused_at_once(schema, error, text, model):
    with pytest.raises(error, match=f"^stream: json_schema {text}"):
        model.stream("a", json_schema=schema)


def test_a_schema_needs_llguidance_and_an_end_of_text(llama_folder, monkeypatch):
    model = wz.llm.load(llama_folder)
    model.eos_ids = frozenset()
    with pytest.raises(ValueError, match="needs a model with an end-of-text token"):
        model.generate("a", json_schema=SCHEMA)
    shelter.import_module.cache_clear()
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(wz.UnsupportedError, match=r"needs llguidance: pip install \"wootz\[grammar\]\""):
        model.generate("a", json_schema=SCHEMA)


def test_a_dead_end_fails_only_its_own_request(model):
    other = model.stream("a", max_tokens=20, seed=1)
    first = next(other)
    with pytest.raises(ValueError, match="after 0 new tokens, logit_bias and the grammar leave none to draw"):
        model.generate("a", json_schema=SCHEMA, logit_bias=dict.fromkeys(letters("{"), -math.inf))
    assert first + "".join(other) == model.generate("a", max_tokens=20, seed=1)


def test_exact_activations_give_the_logits_of_products_that_do_not_round(llama_folder, request):
    rounded, exact = (wz.llm.load(llama_folder, quantize="q4_0", activations=mode) for mode in ("int8", "exact"))
    logits = exact.logits(IDS)
    assert not np.array_equal(logits, rounded.logits(IDS))
    request.getfixturevalue("exact_products")
    assert_array_equal(logits, rounded.logits(IDS))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"activations": "int4"}, ValueError, "activations needs to be 'int8' or 'exact'"),
        ({"cache_tokens": 0}, ValueError, "cache_tokens needs to be at least 1"),
        ({"cache_tokens": 2**50}, MemoryError, "cache_tokens: the model with .* tokens in its cache needs"),
        ({"draft": 3}, TypeError, "draft needs to be a hub name or a path"),
    ],
)
def test_bad_options_of_load(options, error, text, llama_folder):
    with pytest.raises(error, match=f"^load: {text}"):
        wz.llm.load(llama_folder, **options)


def test_the_pool_of_a_draft_has_to_fit_too(llama_folder):
    def mebibytes(**options):
        with pytest.raises(MemoryError) as refusal:
            wz.llm.load(llama_folder, cache_tokens=2**40, **options)
        return float(re.search(r"needs ([\d,.]+)", str(refusal.value))[1].replace(",", ""))

    assert mebibytes(draft=llama_folder) == pytest.approx(2 * mebibytes(), rel=0.01)


def test_a_draft_with_another_vocabulary_is_refused(llama_folder, folder, tmp_path):
    with pytest.raises(ValueError, match=r"^load: draft needs the vocabulary of the model, of 400 tokens, got 1000"):
        wz.llm.load(llama_folder, draft=save(random_llama(vocab_size=1000), tmp_path / "large"))
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    bpe["vocab"]["a"], bpe["vocab"]["b"] = bpe["vocab"]["b"], bpe["vocab"]["a"]
    edit_json(folder / "tokenizer.json", model=bpe)
    with pytest.raises(ValueError, match=r"draft needs the vocabulary of the model, where token \d+ is 'a', got 'b'"):
        wz.llm.load(llama_folder, draft=folder)


def test_a_draft_may_be_padded_otherwise_and_have_a_shorter_context(llama_folder, tmp_path):
    padded = save(random_llama(vocab_size=900, max_position_embeddings=60), tmp_path)
    for own, draft in ((llama_folder, padded), (padded, llama_folder)):
        model, options = wz.llm.load(own, draft=draft), {"max_tokens": 40, "seed": 1}
        assert model.complete(IDS, speculate=True, **options).ids == model.complete(IDS, speculate=False, **options).ids
        assert model._engine().statistics().guessed_tokens > 0


def test_a_repetition_is_guessed_in_few_passes(tmp_path, passes):
    model = wz.llm.load(save(reciting_llama(letters("abcdefghijklmnopqrstuvwxyz")), tmp_path))
    text = model.generate(letters("abcdefghijklmnopqrstuvwxyz abcdef"), max_tokens=20, temperature=0, speculate=True)
    assert (text, len(passes) <= 11) == ("ghijklmnopqrstuvwxyz", True)


def test_a_draft_that_is_always_wrong_is_hardly_used(llama_folder, tmp_path):
    model = wz.llm.load(llama_folder, draft=save(reciting_llama([3, 4]), tmp_path))
    model._engine()._guesser.costs.draft = 0.2
    model._engine()._guesser.note_pass = lambda *_: None  # so that no clock has a say
    assert len(model.complete(IDS, max_tokens=300, seed=1, logit_bias={2: -math.inf}).ids) == 300
    assert 0 < model._engine().statistics().guessed_tokens < 45


@pytest.mark.parametrize(("free_rows", "pays"), [(1, False), (4, True)])
def test_the_cost_of_a_row_is_learned_while_the_speed_drifts(free_rows, pays):
    costs, rng = Costs(draft_share=0.1), np.random.default_rng(0)
    for step, rows in enumerate(rng.integers(1, 9, 600).tolist()):
        seconds = max(rows / free_rows, 1) * (1 + step / 100) * rng.uniform(0.95, 1.05)
        costs.note(1, rows, seconds, tokens=1, draft_seconds=[])
    assert [costs.factor(1, rows) for rows in (2, 4, 8)] == pytest.approx(
        [max(rows / free_rows, 1) for rows in (2, 4, 8)], rel=0.15
    )
    assert costs.pays(0.5, sequences=1, rows=1) == pays


def test_a_draft_that_was_slow_for_a_while_is_tried_again():
    costs = Costs(draft_share=0.1)
    for _ in range(200):
        costs.note(1, 1, seconds=1, tokens=1, draft_seconds=[3])
    assert not costs.pays(0.75, sequences=1, rows=1, draft_passes=1)
    for _ in range(500):
        costs.note(1, 1, seconds=1, tokens=1, draft_seconds=[])
    assert costs.pays(0.75, sequences=1, rows=1, draft_passes=1)
