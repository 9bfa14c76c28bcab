"""Text from small models: sampling, batches, where it ends, and streaming."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llm.samples import TEXTS, edit_json, letters, reciting_llama, save, tiny_tokenizer

import wootz as wz
from wootz.llm.engine.state import CHUNK, MAX_BATCH

CHAT = [{"role": "user", "content": "Hello"}]
SAMPLING = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.5}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """After "A" it says "bcdé€🚀xyz", a byte at a time, and ends."""
    llama = reciting_llama([*letters("Abcdé€🚀xyz"), 2])
    return wz.llm.load(save(llama, tmp_path_factory.mktemp("reciter")))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0, "repetition_penalty": 9}, SAMPLING])
def test_generate_is_a_loop_of_feed_and_sample(options, model):
    prompt = model.encode(TEXTS["story"][:100])
    sequence, new = model.sequence(), []
    for step in range(40):
        logits = sequence.feed(new[-1:] or prompt)
        new += wz.sample(logits[None], history=[prompt + new], seed=[5], step=step, **options).tolist()
    assert not model.eos_ids & set(new)
    assert model.generate(TEXTS["story"][:100], max_tokens=40, seed=5, **options) == model.decode(new)


def test_a_seed_repeats_and_no_seed_does_not(model):
    def text(seed):
        return model.generate("Once", max_tokens=12, temperature=5, seed=seed)

    assert text(1) == text(1) != text(2)
    assert text(2**64 - 1) == text(-1)
    assert len({text(None) for _ in range(4)}) > 1
    assert len(set(model.generate(["Once"] * 4, max_tokens=12, temperature=5))) > 1


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLING])
def test_each_prompt_of_a_batch_gives_its_own_text(quantize, options, llama_folder):
    model = wz.llm.load(llama_folder, quantize=quantize)
    prompts = ["A", TEXTS["history"], CHAT, "The last ferry", TEXTS["recipe"][:400], TEXTS["story"][:600]]
    assert len(model.encode(prompts[1])) > CHUNK
    settings = {"max_tokens": 40, "stop": ["e ", "ar", "in", "on", "re"], "seed": 3, **options}
    streams = [model.stream(prompt, **settings) for prompt in prompts]
    assert model.generate(prompts, **settings) == ["".join(stream) for stream in streams]
    assert len({stream.new_tokens for stream in streams}) > 2  # they left the batch at different steps


def test_a_batch_shares_each_pass_and_finished_prompts_leave(reciter, passes):
    assert copy.copy(reciter).generate(["x", "zzA", "y"], temperature=0, speculate=False) == ["yz", "bcdé€🚀xyz", "z"]
    assert passes == [5, 3, 2, *[1] * 13]


def test_options_may_differ_by_prompt_also_past_the_largest_batch(model):
    temperatures, seeds = [0, 2.0, 2.0], [7, 8, 9]
    alone = [
        model.generate("Once", max_tokens=8, temperature=temperature, seed=seed)
        for temperature, seed in zip(temperatures, seeds, strict=True)
    ]
    assert len(set(alone)) == 3
    many = {"temperature": temperatures * MAX_BATCH, "seed": seeds * MAX_BATCH}
    assert model.generate(["Once"] * 3 * MAX_BATCH, max_tokens=8, **many) == alone * MAX_BATCH


def test_threads_share_a_model(model):
    def text(prompt):
        return model.generate(prompt, max_tokens=10, seed=0)

    prompts = ["One", "Two", "Three", "Four"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, prompts)) == [text(prompt) for prompt in prompts]


def test_a_stream_never_splits_a_character(reciter):
    stream = reciter.stream("A", temperature=0)
    stream.prepare()
    assert list(stream) == list("bcdé€🚀xyz")
    assert (stream.prompt_tokens, stream.new_tokens) == (1, len("bcdé€🚀xyz".encode()) + 1)


@pytest.mark.parametrize(
    ("options", "pieces"),
    [
        ({"max_tokens": 0}, []),
        ({"max_tokens": 2}, ["b", "c"]),
        ({"max_tokens": 4}, ["b", "c", "d", "\N{REPLACEMENT CHARACTER}"]),
        ({"stop": "b"}, []),
        ({"stop": "dé€"}, ["b", "c"]),
        ({"stop": ["x", "é"]}, ["b", "c", "d"]),
        ({"stop": ["d", "cd"]}, ["b"]),
        ({"stop": ["cd!", "€"]}, ["b", "cdé"]),
        ({"stop": "cd!", "max_tokens": 3}, ["b", "cd"]),
        ({"stop": "bcdé€🚀xyz!"}, ["bcdé€🚀xyz"]),
        ({"stop": "Ab", "max_tokens": 1}, ["b"]),
    ],
    ids=str,
)
def test_where_the_text_ends(options, pieces, reciter):
    assert list(reciter.stream("A", temperature=0, **options)) == pieces
    assert reciter.generate("A", temperature=0, **options) == "".join(pieces)


def test_the_generation_config_adds_ends_of_text(tmp_path):
    folder = save(reciting_llama([*letters("Abc"), 7, *letters("de"), 2]), tmp_path)
    assert wz.llm.load(folder).generate("A", temperature=0) == f"bc{tiny_tokenizer().decode([7])}de"
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    model = wz.llm.load(folder)
    assert model.eos_ids == {2, 7}
    assert model.generate(["A", "d"], temperature=0) == ["bc", "e"]


def test_an_end_of_turn_that_only_the_tokenizer_names_stops_the_answer(tmp_path):
    folder = save(reciting_llama([*letters("Abc"), 0, *letters("de"), 2]), tmp_path)
    assert wz.llm.load(folder).generate("A", temperature=0) == "bc<pad>de"
    edit_json(folder / "tokenizer_config.json", eos_token="<pad>")
    assert wz.llm.load(folder).generate("A", temperature=0) == "bc"


def test_text_ends_when_the_context_is_full(tmp_path):
    model = wz.llm.load(save(reciting_llama(letters("Abcdefg")), tmp_path), max_context=5)
    assert model.max_context == 5
    assert model.generate(["A", "zzzA"], temperature=0) == ["bcde", "b"]
    with pytest.raises(ValueError, match="prompt needs 1 to 4 tokens, to leave room in the context of 5, got 6"):
        model.generate(["A", "zzzzzA"])


def test_an_empty_batch(model):
    assert model.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "options", "error", "text"),
    [
        ("", {}, ValueError, "prompt needs 1 to 1279 tokens"),
        ("\ud800", {}, ValueError, "prompt needs to be valid Unicode"),
        (None, {}, TypeError, "prompt needs to be a string or a list of messages, got None"),
        ([1, 400], {}, ValueError, "ids needs values from 0 to 399"),
        ([1, 2.5], {}, TypeError, "ids needs to hold integers"),
        ([1] * 1280, {}, ValueError, "prompt needs 1 to 1279 tokens"),
        ([1], {"tools": []}, ValueError, "tools and chat_template_kwargs need a list of messages"),
        ("A", {"speculate": 1}, TypeError, "speculate needs to be True or False"),
        ("A", {"logit_bias": [1]}, TypeError, "logit_bias needs to be a dict"),
        ("A", {"logit_bias": {"1": 2}}, TypeError, "a key of logit_bias needs to be an integer"),
        ("A", {"logit_bias": {-1: 2}}, ValueError, "logit_bias needs ids from 0 to 399"),
        ("A", {"logit_bias": {1: math.nan}}, ValueError, "a value of logit_bias needs to be finite"),
        ("A", {"logit_bias": {1: np.ones(2)}}, TypeError, "a value of logit_bias needs to be a number"),
        ("A", {"logit_bias": dict.fromkeys(range(400), -math.inf)}, ValueError, "needs to leave a token"),
        ("A", {"presence_penalty": math.inf}, ValueError, "presence_penalty needs to be finite"),
        ("A", {"frequency_penalty": "1"}, TypeError, "frequency_penalty needs to be a number"),
        ([{"role": "user"}], {}, ValueError, "a message needs a string as 'role' and as 'content'"),
        ("A", {"max_tokens": -1}, ValueError, "max_tokens needs to be at least 0, got -1"),
        ("A", {"max_tokens": 2.5}, TypeError, "max_tokens needs to be an integer"),
        ("A", {"stop": ""}, ValueError, "stop needs at least one character"),
        ("A", {"stop": [2]}, TypeError, "stop needs to be a string or a list of strings"),
        ("A", {"temperature": -1}, ValueError, "temperature needs to be finite and at least 0, got -1"),
        ("A", {"top_p": 1.5}, ValueError, "top_p needs to be from 0 to 1"),
        ("A", {"seed": [1, 2]}, ValueError, "seed needs to broadcast to"),
        ("A", {"temp": 1}, TypeError, "a sampling option is temperature, .*, got temp"),
    ],
)
def test_bad_requests_fail_at_the_call(prompt, options, error, text, model):
    for function in (model.generate, model.complete, model.stream):
        with pytest.raises(error, match=f"^{function.__name__}: .*{text}"):
            function(prompt, **options)
