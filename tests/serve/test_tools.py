"""Tool calls and thinking over HTTP: in every format on a random model, and for real on a trained one."""

import contextlib
import json

import openai
import pytest
from llm import samples
from serve.families import FAMILIES, codec
from serve.running import HELLO, serving

import wootz as wz
from wootz.llm.text.reply_formats import ReplyFormat

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Every value is bounded, so that a random model comes to an end.
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 3},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/hour"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["days", "hours"],
    "additionalProperties": False,
    "$defs": {
        "hour": {
            "type": "object",
            "properties": {"am": {"type": "boolean"}},
            "required": ["am"],
            "additionalProperties": False,
        }
    },
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}
NOW = {"type": "function", "function": {"name": "now"}}


@contextlib.contextmanager
def serving_template(folder, template):
    samples.save(samples.random_llama(vocab_size=codec().get_vocab_size()), folder)
    codec().save(str(folder / "tokenizer.json"))
    samples.edit_json(folder / "tokenizer_config.json", chat_template=template)
    with serving(wz.llm.load(folder, kv_dtype="float32")) as server:
        yield server


def streamed(server, **fields):
    """Gives the choice that the SDK puts together from a stream."""
    with server.client.chat.completions.stream(model="any", **fields) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_random_model_has_to_call_the_tool(name, tmp_path):
    thinking = ReplyFormat.of(FAMILIES[name].clues).thinking
    # A random model would never end a thought.
    ends = {codec().token_to_id(thinking.closing): 8} if thinking else {}
    fields = {"messages": HELLO, "tools": [WEATHER, NOW], "logit_bias": ends}
    with serving_template(tmp_path, f"{{# {FAMILIES[name].clues} #}}{samples.TEMPLATE}") as server:
        for seed in range(4):
            named = {"seed": seed, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
            [choice] = server.chat(**fields, **named).choices
            [(called, arguments)] = calls_of(choice)
            assert (called, choice.finish_reason, choice.message.content) == ("weather", "tool_calls", None)
            assert arguments.keys() <= PARAMETERS["properties"].keys()
            assert (arguments["days"] in range(1, 10), arguments.get("unit") in ("C", "F", None)) == (True, True)
            assert [type(hour["am"]) for hour in arguments["hours"]] in ([bool], [bool, bool])
            assert len(arguments.get("city") or "") <= 3
            assert calls_of(streamed(server, **fields, **named)) == calls_of(choice)
            [choice] = server.chat(**fields, seed=seed, tool_choice="required").choices
            assert {called for called, _ in calls_of(choice)} <= {"weather", "now"}
        [cut] = server.chat(**fields | {"logit_bias": {}}, **named, max_tokens=2).choices
        assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)


def test_thinking_is_set_apart_unless_it_is_turned_off(tmp_path):
    template = samples.TEMPLATE + "<think>{% if enable_thinking is false %}</think>{% endif %}"
    fields = {"seed": 0, "max_tokens": 60, "logit_bias": {codec().token_to_id("</think>"): 3, 2: -100}}
    with serving_template(tmp_path, template) as server:
        text = server.complete("<s>user: Hello</s><s>assistant:<think>", **fields).choices[0].text
        thought, _, content = text.partition("</think>")
        assert thought.strip()
        assert content.strip()
        for choice in (server.chat(**fields).choices[0], streamed(server, messages=HELLO, **fields)):
            assert (choice.message.reasoning_content, choice.message.content) == (thought.strip(), content.lstrip())
        for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
            assert "reasoning_content" not in server.chat(**fields, extra_body=off).choices[0].message.to_dict()


def test_what_the_template_sees_of_earlier_calls(tmp_path):
    template = (
        "{# <tool_call> tool_calls #}{{ raise_exception("
        "[messages | map(attribute='role') | list, messages[2].tool_calls[0].function.arguments, tools | length]"
        " | tojson) if tools else 'no tools' }}"
    )
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 2}'}}
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO, {"role": "assistant", "tool_calls": [call]}]
    with serving_template(tmp_path, template) as server:
        with pytest.raises(openai.BadRequestError) as refusal:
            server.chat(messages, tools=[NOW])
        seen = '[["system", "user", "assistant"], {"days": 2}, 1]'
        assert refusal.value.body["message"] == f"the model's chat template failed: {seen}"  # and names no file
        assert (
            server.chat(messages, tools=[NOW], tool_choice="none", max_tokens=1).choices[0].message.tool_calls is None
        )


@pytest.mark.slow
def test_granite_calls_a_tool_and_tells_its_result():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": city}
    question = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    fields = {"tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 80}
    # The template would write today's date into its own system message.
    system = (
        "You are a helpful AI assistant with access to the following tools. When a tool is required to answer the "
        "user's query, respond with <|tool_call|> followed by a JSON list of tools used."
    )
    messages = [{"role": "system", "content": system}, *question]
    with serving(wz.llm.load(GRANITE)) as server:
        [choice] = server.chat(messages, **fields).choices
        expected = [("get_weather", {"city": "Oslo"})]
        assert (calls_of(choice), choice.finish_reason) == (expected, "tool_calls")
        assert calls_of(streamed(server, messages=messages, **fields)) == expected
        assert calls_of(server.chat(messages, tool_choice="required", **fields).choices[0]) == expected
        result = {
            "role": "tool",
            "tool_call_id": choice.message.tool_calls[0].id,
            "content": '{"celsius": 17, "sky": "fog"}',
        }
        answer = server.chat([*messages, choice.message, result], **fields)
    assert answer.choices[0].finish_reason == "stop"
    assert "17" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 0
