"""Through the `openai` package, the server gives what the model gives, in OpenAI's forms."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from llm import samples
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serve.running import CHAT, COMPLETIONS, ENDLESS, HELLO, serving

import wootz as wz

SAMPLING = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.6},
    {"top_k": 3},
    {"min_p": 0.4},
    {"temperature": 0, "repetition_penalty": 3.0},
    {"temperature": 0, "presence_penalty": -2.0},
    {"temperature": 0, "frequency_penalty": -1.0},
    {"logit_bias": {77: 4.0}},
]
SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 0, "maximum": 99}, "pet": {"enum": ["cat", "dog"]}},
    "required": ["age", "pet"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("options", SAMPLING, ids=str)
def test_the_text_is_the_models(server, tiny, options):
    fields = {"max_tokens": 24, "seed": 5, "extra_body": options}
    for prompt, text, pieces in (
        (
            HELLO,
            server.chat(**fields).choices[0].message.content,
            [chunk.choices[0].delta.content or "" for chunk in server.chat(stream=True, **fields)],
        ),
        (
            "Once",
            server.complete(**fields).choices[0].text,
            [chunk.choices[0].text for chunk in server.complete(stream=True, **fields)],
        ),
    ):
        assert text == "".join(pieces) == tiny.generate(prompt, max_tokens=24, seed=5, **options)
        assert text != tiny.generate(prompt, max_tokens=24, seed=5)


def test_answers_have_the_sdks_types_to_the_letter(server, tiny):
    fields = {"max_tokens": 3, "n": 2, **ENDLESS}
    chat = fields | {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
    server.send(CHAT, chat)  # so that both answers below find the prompt cached
    whole = ChatCompletion.model_validate_json(server.send(CHAT, chat)[1], strict=True)
    Completion.model_validate_json(server.send(COMPLETIONS, fields | {"prompt": "a", "logprobs": 1})[1], strict=True)
    prompt = len(tiny.encode(HELLO))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        prompt,
        6,
        prompt + 6,
    )
    assert (whole.model, [(c.index, c.finish_reason) for c in whole.choices]) == (
        "tiny",
        [(0, "length"), (1, "length")],
    )

    _, text = server.send(CHAT, chat | {"stream": True, "stream_options": {"include_usage": True}})
    *events, done = [event.removeprefix("data: ") for event in text.split("\n\n") if event.startswith("data: ")]
    *chunks, last = [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events]
    assert (done, last.choices, last.usage, len({chunk.id for chunk in chunks})) == ("[DONE]", [], whole.usage, 1)
    for index in range(2):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert own[0].delta.role == "assistant"
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["length"]
        assert sum(len(choice.logprobs.content) for choice in own if choice.logprobs) == 3


def test_both_names_of_the_limit_and_none(server, tiny):
    assert server.chat(max_completion_tokens=5, max_tokens=9, **ENDLESS).usage.completion_tokens == 5
    assert server.chat(max_tokens=0).choices[0].message.content == ""
    for limit in (None, 10**6):
        answer = server.complete(samples.random_ids(tiny.max_context - 300), max_tokens=limit, **ENDLESS)
        assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (300, "length")


def test_an_answer_ends_at_a_stop_string_or_the_end_of_text(server):
    text = server.complete(max_tokens=30, temperature=0).choices[0].text
    stop = next(text[at : at + 2] for at in range(8, len(text)) if text[at : at + 2].isalpha())
    for stops in (stop, ["never", stop]):
        [choice] = server.complete(max_tokens=30, temperature=0, stop=stops).choices
        assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    [choice] = server.chat(logit_bias={2: 100}, logprobs=True).choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs.content) == ("", "stop", [])


def test_several_prompts_with_several_choices(server, tiny):
    prompts = [[5, 6, 7], [8, 9]]
    answer = server.complete(prompts, n=2, seed=2**64 - 1, max_tokens=6, **ENDLESS)
    expected = [tiny.generate(ids, seed=seed, max_tokens=6, **ENDLESS) for ids in prompts for seed in (-1, 0)]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == 5


def test_a_second_turn_counts_its_cached_tokens(server):
    ids = samples.random_ids(200, seed=1)
    cached = [server.complete([*ids, n], max_tokens=1).usage.prompt_tokens_details.cached_tokens for n in (5, 6)]
    assert cached[0] == 0
    assert 192 <= cached[1] <= 200


def test_echoed_log_probabilities_are_those_of_transformers(server, tiny):
    prompt = "Crème brûlée, once more"
    ids = tiny.encode(prompt)
    expected = torch.from_numpy(samples.oracle_logits(samples.random_llama(), ids)).log_softmax(-1).numpy()
    [choice] = server.complete(prompt, echo=True, logprobs=2, max_tokens=1, temperature=0).choices
    scores, drawn = choice.logprobs, expected[-1].argmax()
    assert choice.text == prompt + tiny.decode([drawn])
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    np.testing.assert_allclose(scores.token_logprobs[1:], expected[range(len(ids)), [*ids[1:], drawn]], atol=1e-4)
    best = [list(top.values())[:2] for top in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, -np.sort(-expected)[:, :2], atol=1e-4)
    for token, offset, top in zip(scores.tokens[1:], scores.text_offset[1:], scores.top_logprobs[1:], strict=True):
        assert token in top
        assert token.startswith("bytes:\\x") or choice.text[offset:].startswith(token)
    [alone] = server.complete(ids, echo=True, logprobs=0, max_tokens=0).choices
    assert (alone.text, alone.logprobs.token_logprobs) == (prompt, scores.token_logprobs[:-1])


def test_a_chats_log_probabilities_spell_its_content(server, tiny):
    [choice] = server.chat(max_tokens=40, seed=1, logprobs=True, top_logprobs=3, **ENDLESS).choices
    entries, expected = choice.logprobs.content, tiny.complete(HELLO, max_tokens=40, seed=1, logprobs=3, **ENDLESS)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
    assert [entry.logprob for entry in entries] == list(expected.logprobs)
    assert {len(entry.top_logprobs) for entry in entries} == {3}


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_follows_a_schema(server, seed):
    format = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    chat = server.chat(response_format=format, seed=seed).choices[0].message.content
    for value in map(json.loads, (chat, server.complete(extra_body={"response_format": format}).choices[0].text)):
        assert list(value) == ["age", "pet"]
        assert (value["age"] in range(100), value["pet"] in ("cat", "dog")) == (True, True)
    assert server.chat(response_format={"type": "json_object"}, max_tokens=4).choices[0].message.content[0] == "{"


def test_a_seed_gives_one_answer_under_any_load(tiny_folder):
    def answer(seed):
        [choice] = server.complete(samples.random_ids(20 + 9 * seed), seed=seed, max_tokens=60, logprobs=0).choices
        return choice.text, choice.logprobs.token_logprobs

    with serving(wz.llm.load(tiny_folder, kv_dtype="float32", cache_tokens=512)) as server:
        with ThreadPoolExecutor(16) as pool:
            crowded = list(pool.map(answer, range(16)))
        assert crowded == list(map(answer, range(16)))


def test_what_could_never_fit_the_pool_is_too_long_a_context(tiny_folder):
    with serving(wz.llm.load(tiny_folder, kv_dtype="float32", cache_tokens=64)) as server:
        status, body = server.send(COMPLETIONS, {"prompt": [5] * 60, "max_tokens": 5})
    assert (status, json.loads(body)["error"]["code"]) == (400, "context_length_exceeded")


def test_models_health_and_metrics(server):
    [card] = server.client.models.list()
    assert (card.id, server.client.models.retrieve("tiny")) == ("tiny", card)
    assert [server.send(path)[0] for path in ("/health", "/v1/models/other", "/docs", CHAT)] == [200, 404, 404, 405]

    def counts():
        server.wait_until_idle()
        answered = server.metric("wootz_requests_total", path=COMPLETIONS, status="200")
        return np.array([answered, *(server.metric("wootz_tokens_total", kind=k) for k in ("prompt", "completion"))])

    before = counts()
    server.complete([5, 6, 7], max_tokens=4, **ENDLESS)
    assert (counts() - before).tolist() == [1, 3, 4]
