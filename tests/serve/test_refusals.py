"""A wrong request gets a quick answer in OpenAI's form, and so does one that has no right to come."""

import json
import logging
import os
import socket

import openai
import pytest
from serve.running import CHAT, COMPLETIONS, HELLO, serving

from wootz.serve import chat, create_app, limits


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": body}}}


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]}]


TOOL = {"type": "function", "function": {"name": "f"}}
# Compiled in the server's own process, this would overflow its stack.
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(30000)} | {"30000": {}}}
FOR_BOTH = [
    ({"temperature": 2.5}, "temperature"),
    ({"temperature": "0"}, "temperature"),
    ({"top_p": -1}, "top_p"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"seed": 2**64}, "seed"),
    ({"n": 0}, "n"),
    ({"n": limits.MAX_CHOICES + 1}, "n"),
    ({"best_of": 2}, "best_of"),
    ({"stop": [1]}, "stop[0]"),
    ({"stop": ["a"] * (limits.MAX_STOPS + 1)}, "stop"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"5": 101}}, "logit_bias"),
    ({"logit_bias": {"400": 1}}, "logit_bias"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"suffix": "end"}, "suffix"),
    ({"min_tokens": 5}, "min_tokens"),
    ({"modalities": ["text", "audio"]}, "modalities"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "json_schema"),
    (schema({"type": "unheard of"}), "unheard of"),
    (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    (schema({"type": "string", "pattern": "(?=a)"}), "look-around"),
    (schema(CHAIN), "too large to compile"),
    ({"unknown": nested(limits.MAX_NESTING)}, "nested"),
    ({"unknown": [[]] * limits.MAX_CONTAINERS}, "arrays and objects"),
]
FOR_CHAT = [
    ({"messages": []}, "messages"),
    ({"messages": ["Hello"]}, "messages[0]"),
    ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "content"),
    ({"messages": [{"role": "user", "content": 5}]}, "content"),
    ({"messages": [{"role": "user", "content": "a", "images": ["a"]}]}, "images"),
    ({"messages": [{"role": "user", "content": "é " * 2000}]}, "context_length_exceeded"),
    ({"messages": calling("{")}, "messages[0].tool_calls[0].function.arguments"),
    ({"messages": calling("[]")}, "arguments"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"tools": [TOOL]}, "no tool calls"),
    ({"tools": [TOOL, TOOL]}, "different names"),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": TOOL}, "tool_choice"),
    ({"functions": [{"name": "f"}]}, "functions"),
]
FOR_COMPLETIONS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [True]}, "prompt"),
    ({"prompt": [400]}, "400"),
    ({"prompt": [5] * 1280}, "context_length_exceeded"),
    ({"prompt": ["a"] * 65, "n": 2}, "at most 128"),
    ({"logprobs": True}, "logprobs"),
]
VALID = {CHAT: {"messages": HELLO, "max_tokens": 1}, COMPLETIONS: {"prompt": "a", "max_tokens": 1}}
WRONG = [(CHAT, *case) for case in FOR_BOTH + FOR_CHAT] + [(COMPLETIONS, *case) for case in FOR_BOTH + FOR_COMPLETIONS]


def refusal(answer):
    status, body = answer
    assert json.loads(body)["error"].keys() == {"message", "type", "param", "code"}
    return status


@pytest.mark.parametrize(("path", "fields", "named"), WRONG, ids=lambda value: str(value)[:50])
def test_a_wrong_field_is_named(server, path, fields, named):
    answer = server.send(path, VALID[path] | fields | {"stream": True})
    assert refusal(answer) == 400
    assert named in answer[1]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "x": NaN}',
        b"[" * 10**6,
        b'{"prompt": "a", "repetition_penalty": 1e999}',
    ],
    ids=lambda body: str(body[:30]),
)
def test_a_body_that_is_no_json_object(server, body):
    assert refusal(server.send(COMPLETIONS, body)) == 400


@pytest.mark.parametrize("path", VALID)
def test_unknown_fields_nulls_and_neutral_values_pass(server, path):
    fields = {"unknown": nested(limits.MAX_NESTING - 1), "user": "me", "temperature": None, "stop": "", "top_k": -1}
    assert server.send(path, VALID[path] | fields | {"min_tokens": 0, "tools": [], "best_of": 1})[0] == 200


def test_a_schema_that_is_not_strict_may_have_keywords_that_we_lack(server):
    format = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}, "strict": False}}
    assert server.chat(response_format=format, max_tokens=1).choices[0].message.content.startswith("[")


def test_no_file_or_address_in_a_request_is_opened(server, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in (f"http://127.0.0.1:{bait.getsockname()[1]}/a", file.as_uri()):
            image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            for fields in ({"messages": image}, schema({"$ref": url})):
                assert refusal(server.send(CHAT, VALID[CHAT] | fields)) == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_large_body_is_refused_before_it_has_come(server):
    chunk = b"%x\r\n%s\r\n" % (limits.MAX_BODY + 1, b" " * (limits.MAX_BODY + 1))
    for header, start in ((("Content-Length", limits.MAX_BODY + 1), b""), (("Transfer-Encoding", "chunked"), chunk)):
        with server.connect() as connection:
            connection.putrequest("POST", CHAT)
            connection.putheader(*header)
            connection.endheaders(start)
            response = connection.getresponse()
            assert refusal((response.status, response.read())) == 413
    assert server.send(COMPLETIONS, json.dumps(VALID[COMPLETIONS]).ljust(limits.MAX_BODY))[0] == 200


def test_a_body_that_never_comes_gives_up_its_place(server, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE", 0.05)
    assert refusal(server.send(CHAT, b"{", {"Content-Length": "2"})) == 408
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", host, 200) for host in ("localhost", "LOCALHOST:8000", "127.0.0.2:1", "[::1]:8000")),
        *(("Host", host, 403) for host in ("a.example", "localhost.example", "127.0.0.1.example", "a@localhost", "")),
        *(("Origin", page, 403) for page in ("https://a.example", "null", "http://localhost:3000")),
        ("Origin", "http://127.0.0.1:{}", 200),
    ],
)
def test_no_web_page_can_use_it(server, header, value, status):
    headers = {header: value.format(server.port)}
    answers = [server.send(CHAT, VALID[CHAT], headers), server.send("/health", None, headers)]
    assert [answer[0] if status == 200 else refusal(answer) for answer in answers] == [status] * 2


def test_a_key_guards_all_but_health(tiny):
    with serving(tiny, api_key="sesame", is_local=False) as server:
        assert server.send(CHAT, VALID[CHAT], {"Host": "a.example", "Origin": "https://b.example"})[0] == 200
        for wrong in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer sésame"):
            headers = {"Authorization": wrong}
            assert refusal(server.send(CHAT, VALID[CHAT], headers)) == 401
            assert [server.send(p, None, headers)[0] for p in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="other").models.list()
    with serving(tiny, is_local=False) as server:
        assert server.send("/v1/models", None, {"Host": "a.example"})[0] == 200
        for page in ("http://b.example", "http://a.example"):  # the second has pointed its name at the server
            assert server.send(CHAT, VALID[CHAT], {"Host": "a.example", "Origin": page})[0] == 403
    with pytest.raises(ValueError, match="api_key needs at least one character"):
        create_app(tiny, "tiny", api_key="")


def test_a_name_and_a_key_need_not_be_unicode(tiny):
    with serving(tiny, os.fsdecode(b"caf\xe9"), api_key=os.fsdecode(b"cl\xe9")) as server:
        _, cards = server.send("/v1/models", None, {"Authorization": b"Bearer cl\xe9"})
    assert json.loads(cards)["data"][0]["id"] == "caf?"


def test_a_fault_of_ours_is_a_500_whose_cause_is_only_logged(server, monkeypatch, caplog):
    monkeypatch.setattr(chat._Choice, "add", lambda *_: 1 / 0)
    with caplog.at_level(logging.ERROR, "wootz.serve"):
        answer = server.send(CHAT, VALID[CHAT])
        with pytest.raises(openai.APIError, match="the server failed"):
            list(server.chat(stream=True))
    assert (refusal(answer), "division" in answer[1], "ZeroDivisionError" in caplog.text) == (500, False, True)
    server.wait_until_idle()
