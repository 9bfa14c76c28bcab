"""Tools, tool calls and template variables, against transformers on the same files."""

import dataclasses
import types

import numpy as np
import pytest
import transformers
from llm.samples import TEMPLATE, edit_json, letters, reciting_llama, save

import wootz as wz

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "In <°C>", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
ASK, RESULT = {"role": "user", "content": "Weather?"}, {"role": "tool", "content": "Sunny"}
WITH_TOOLS = (
    "{% if tools is not none %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ bos_token + m.role }}"
    "{{ m.reasoning_content }}|{{ m.thinking }}|{% if m.content is none %}null{% else %}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}>{% endif %}{% if enable_thinking is false %}<think></think>{% endif %}"
)


def both(folder, template):
    edit_json(folder / "tokenizer_config.json", chat_template=template, eos_token="</s>")
    return wz.llm.load(folder), transformers.AutoTokenizer.from_pretrained(folder)


def their_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **{"add_generation_prompt": True} | options)


@dataclasses.dataclass
class Call:
    function: dict


@pytest.mark.parametrize(
    "answer",
    [
        {"content": None, "tool_calls": [CALL]},
        {"tool_calls": [CALL, CALL]},
        {"content": "Wait.", "tool_calls": [Call(CALL["function"]), types.SimpleNamespace(model_dump=CALL.copy)]},
        {"content": "Wait.", "reasoning": "Hm."},
        {"content": "Wait.", "reasoning_content": "Hm.", "thinking": "So."},
    ],
    ids=["null", "absent", "objects", "reasoning", "thinking"],
)
def test_tools_calls_and_variables_reach_the_template(answer, folder):
    (model, theirs), messages = both(folder, WITH_TOOLS), [ASK, {"role": "assistant", **answer}, RESULT]
    for tools in (None, [], TOOLS):
        for kwargs in ({}, {"enable_thinking": np.False_}, {"add_generation_prompt": False, "bos_token": "^"}):
            ours = model.encode(messages, tools=tools, chat_template_kwargs=kwargs)
            assert ours == their_ids(theirs, messages, tools=tools, **kwargs)


@pytest.mark.parametrize("call", [{"content": None}, {}])
def test_a_template_that_fails_on_null_content_gets_an_empty_string(call, folder):
    (model, theirs), answer = both(folder, TEMPLATE), {"role": "assistant", "tool_calls": [CALL]}
    in_parts = ASK | {"content": [{"type": "text", "text": ASK["content"]}]}
    assert model.encode([in_parts, answer | call]) == their_ids(theirs, [ASK, answer | {"content": ""}])


def test_tools_choose_the_template_for_them(folder, tmp_path):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": WITH_TOOLS}]
    model, theirs = both(folder, named)
    theirs.save_pretrained(saved := tmp_path / "saved")  # as a file for each template
    for file in ("config.json", "model.safetensors"):
        (saved / file).symlink_to(folder / file)
    for ours in (model, wz.llm.load(saved)):
        assert ours.encode([ASK]) == their_ids(theirs, [ASK])
        assert ours.encode([ASK], tools=TOOLS) == their_ids(theirs, [ASK], tools=TOOLS)


def test_generate_and_stream_pass_them_on(tmp_path):
    save(reciting_llama([*letters("Abcd"), 2]), tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template="{{ 'b' if tools else start | default('A') }}")
    model = wz.llm.load(tmp_path)
    for options, text in [({}, "bcd"), ({"tools": TOOLS}, "cd"), ({"chat_template_kwargs": {"start": "c"}}, "d")]:
        assert model.generate([[ASK], [ASK]], temperature=0, **options) == [text, text]
        assert "".join(model.stream([ASK], temperature=0, **options)) == text


@pytest.mark.parametrize(
    ("prompt", "options", "error", "cause"),
    [
        ([ASK], {"tools": TOOLS[0]}, TypeError, "tools needs to be a list of dicts"),
        ([ASK], {"tools": [print]}, TypeError, "tools needs to be a list of dicts"),
        ([ASK], {"chat_template_kwargs": "a=1"}, TypeError, "chat_template_kwargs needs to be a dict"),
        ([ASK], {"chat_template_kwargs": {"messages": []}}, ValueError, "chat_template_kwargs cannot set 'messages'"),
        ("Hi", {"tools": TOOLS}, ValueError, "tools and chat_template_kwargs need a list of messages"),
        ([ASK | {"content": None, "tool_calls": []}], {}, ValueError, "a message needs .* null beside 'tool_calls'"),
        ([ASK | {"tool_calls": CALL}], {}, ValueError, "a message needs a list as 'tool_calls'"),
    ],
)
def test_bad_requests_fail_at_the_call(prompt, options, error, cause, model):
    for function in (model.encode, model.generate, model.stream):
        with pytest.raises(error, match=f"^{function.__name__}: {cause}"):
            function(prompt, **options)
