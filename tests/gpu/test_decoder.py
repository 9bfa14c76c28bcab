"""A tiny decoder with random weights, against the same one on the reference backend."""

import numpy as np
import pytest
from gpu.samples import IDS
from llm.families import random_model
from llm.samples import random_ids, save

import wootz as wz
from wootz.cli import main

pytestmark = pytest.mark.usefixtures("device")


EXACT = {"dtype": "float32", "kv_dtype": "float32"}


@pytest.mark.parametrize(
    ("options", "share"),
    [(EXACT, 1e-5), (EXACT | {"quantize": "q4_0"}, 1e-5), ({}, 3e-2), ({"quantize": "q4_0"}, 4e-3)],
    ids=str,
)
def test_logits_match_the_reference(device, folder, options, share):
    with wz.use_backend("reference"):
        expected = wz.llm.load(folder, **options | EXACT).logits(IDS)
    model = wz.llm.load(folder, device=device, **options)
    sequence = model.sequence()
    stepwise = [sequence.feed(IDS[:62]), *(sequence.feed([token]) for token in IDS[62:])]  # on to a second page
    for logits, truth in ((model.logits(IDS), expected), (np.array(stepwise), expected[61:])):
        np.testing.assert_allclose(logits, truth, rtol=0, atol=share * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize(("dtype", "share"), [("float32", 2e-3), ("float16", 2e-2)])
def test_an_int8_cache_gives_the_logits_of_the_host(device, folder, dtype, share):
    def logits(device, dtype):
        sequence = wz.llm.load(folder, device=device, dtype=dtype, kv_dtype="int8").sequence()
        sequence.feed(IDS[:30])
        fork = sequence.fork()  # which copies a page
        return [fork.feed([token]) for token in IDS[30:33]]

    expected = logits("cpu", "float32")
    np.testing.assert_allclose(logits(device, dtype), expected, rtol=0, atol=share * np.abs(expected).max())


def test_a_batch_draws_the_same_text_as_on_the_host(device, folder):
    prompts = ["w5 w9 w1", "w7", " ".join(f"w{number}" for number in IDS[:30])]
    options = {"max_tokens": 6, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.3, "seed": 3}
    expected = wz.llm.load(folder, **EXACT).generate(prompts, **options)
    assert all(expected)
    assert wz.llm.load(folder, device=device, **EXACT).generate(prompts, **options) == expected


def test_shared_pages_guesses_and_scores_give_the_answers_of_the_host(device, folder, monkeypatch):
    def answers(device):
        model = wz.llm.load(folder, device=device, draft=folder, **EXACT)
        options = {"max_tokens": 4, "temperature": 0, "logprobs": 1, "speculate": True}
        first = model.complete(IDS[:62], **options)
        return model, [first, model.complete([*IDS[:60], 3], logit_bias={5: 0.5}, **options)]

    monkeypatch.setattr("wootz.llm.engine.state._FIRST_ON_GPU", 1)  # so that the arrays have to grow
    (model, ours), (_, expected) = answers(device), answers("cpu")
    assert [(each.ids, each.cached_tokens) for each in ours] == [(expected[0].ids, 0), (expected[1].ids, 60)]
    np.testing.assert_allclose([each.logprobs for each in ours], [each.logprobs for each in expected], atol=1e-4)
    assert model._engine().statistics().accepted_tokens > 0


def test_recurrent_state_is_cleared_copied_and_put_back_after_a_wrong_guess(device, tmp_path):
    def answers(device):
        model, options = wz.llm.load(tmp_path, device=device, **EXACT), {"max_tokens": 4, "temperature": 0}
        first = model.complete([5, 6, 5, 6], logit_bias={5: 99}, speculate=True, logprobs=0, **options)
        assert model._engine().statistics().guessed_tokens > model._engine().statistics().accepted_tokens
        return first, model.complete([5, 6, 5, 6, *first.ids], logprobs=0, **options)

    save(random_model("lfm2"), tmp_path)
    for ours, expected in zip(answers(device), answers("cpu"), strict=True):
        assert ours.ids == expected.ids
        np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-4)
    assert ours.cached_tokens > 0


def test_a_window_goes_on_from_a_prefix_without_its_first_page(device, tmp_path):
    save(random_model("mistral", sliding_window=4), tmp_path)
    prompt, options = random_ids(72), {"max_tokens": 2, "temperature": 0, "logprobs": 0}
    model = wz.llm.load(tmp_path, device=device, **EXACT)
    first, again = model.complete(prompt, **options), model.complete(prompt, **options)
    assert (again.ids, again.cached_tokens) == (first.ids, 71)
    np.testing.assert_allclose(again.logprobs, first.logprobs, atol=1e-4)


def test_the_command(device, folder, capsys):
    assert main(["generate", "w3 w4", "--raw", "--model", str(folder), "--device", device, "--max-tokens", "4"]) == 0
    printed = capsys.readouterr()
    assert len(printed.out.split()) == 4
    assert "decode: 3 tokens" in printed.err
