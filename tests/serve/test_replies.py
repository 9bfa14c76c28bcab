"""An answer's thinking, content and tool calls are told apart, in each family's format."""

import json

import pytest
from hypothesis import given, strategies
from serve.families import FAMILIES, JSON, MARKS, NOW, OSLO, read

from wootz.llm.text.reply import ReplyReader, Text
from wootz.llm.text.reply_formats import ReplyFormat
from wootz.llm.text.tool import Tool

FORMATS = {name: ReplyFormat.of(family.clues) for name, family in FAMILIES.items()}
CALL = f'{{"name": "weather", "arguments": {JSON}}}'


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_is_read_whole_and_letter_by_letter(name):
    family = FAMILIES[name]
    for pieces in ([family.answer], family.answer):
        assert read(FORMATS[name], pieces) == (family.reasoning, "", family.calls)


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("qwen3", f"Let me see.\n<tool_call>{CALL}</tool_call>\nDone.", ("", "Let me see.\nDone.", (OSLO,))),
        ("qwen3", f"<tool_call>\n{CALL}", ("", "", (OSLO,))),
        ("qwen3", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(JSON)}}}</tool_call>', ("", "", (OSLO,))),
        ("qwen3", f"<tool_call>?</tool_call> <tool_call>{CALL}</tool_call>", ("", "<tool_call>?</tool_call>", (OSLO,))),
        ("qwen3", f"<think>Not <tool_call>{CALL}</tool_call>", (f"Not <tool_call>{CALL}</tool_call>", "", ())),
        ("qwen3", "<think>\n\n</think>\n\nYes. ", ("", "Yes. ", ())),
        ("llama", f'<|python_tag|>{CALL}; {{"name": "now", "parameters": {{}}}}', ("", "", (OSLO, NOW))),
        ("granite3", f'<tool_call>[{{"arguments": {JSON}, "name": "weather"}}]', ("", "", (OSLO,))),
        ("mistral", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{JSON}", ("", "", (OSLO,))),
        ("gpt-oss", f" to=functions.weather<|channel|>commentary json<|message|>{JSON}", ("", "", (OSLO,))),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Rain.",
            ("Hm.", "Rain.", ()),
        ),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.now<|message|>{}",
            ("", "I will look.", (NOW,)),
        ),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Well.<|end|><|start|>assistant<|channel|>final<|message|>Rain.",
            ("", "Well.\nRain.", ()),
        ),
        ("qwen3", "<think>One.</think><think>Two.</think>Yes.", ("One.\nTwo.", "Yes.", ())),
    ],
)
def test_other_ways_in_which_models_write(name, answer, expected):
    assert read(FORMATS[name], [answer]) == read(FORMATS[name], answer) == expected


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("qwen3", "  Write <think> and </think>, or <tool_call> and <tool_\n"),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Os'),
        ("qwen3", '<tool_call>{"name": "unheard_of", "arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": ["weather"], "arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
        ("qwen3", "<tool_call>" + "[" * 5000),
        ("qwen3.5", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</function>\n</tool_call>"),
        ("llama", ' {"name": "Ada", "born": 1815}'),
        ("llama", f"Such as {CALL}"),
        ("granite3", "<|tool_call|>[]"),
        ("mistral", "[TOOL_CALLS]weather[ARGS]{city}"),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Oslo}<tool_call|>'),
        ("glm4.7", "<tool_call>weather<arg_key>city</arg_key></tool_call>"),
    ],
    ids=lambda value: value[:40],
)
def test_what_does_not_parse_is_content(name, answer):
    assert read(FORMATS[name], [answer]) == read(FORMATS[name], answer) == ("", answer, ())


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_that_is_cut_off_gives_only_whole_calls(name):
    _, answer, expected, _ = FAMILIES[name]
    for end in range(len(answer)):
        calls = read(FORMATS[name], [answer[:end]])[2]
        assert calls == expected[: len(calls)]


@pytest.mark.parametrize("name", FAMILIES)
def test_without_tools_a_call_is_content(name):
    _, content, calls = read(FORMATS[name], [FAMILIES[name].answer], tools=[])
    assert ("Oslo" in content, calls) == (True, ())


@pytest.mark.parametrize("name", FAMILIES)
def test_an_argument_may_hold_the_marks_of_a_call(name):
    calls = FORMATS[name].calls
    city = f"{calls.closing.strip()} {calls.opening.strip()} <|python_tag|>{{,a:"
    assert read(FORMATS[name], FAMILIES[name].answer.replace("Oslo", city))[2][0] == (
        "weather",
        {"city": city, "days": 2},
    )


@given(strategies.sampled_from(list(FAMILIES)), strategies.data())
def test_a_damaged_answer_loses_no_word_and_reads_alike_in_any_pieces(name, data):
    answer = FAMILIES[name].answer
    for _ in range(data.draw(strategies.integers(1, 3))):
        at, cut = data.draw(strategies.integers(0, len(answer))), data.draw(strategies.integers(0, 12))
        answer = answer[:at] + data.draw(strategies.sampled_from([*MARKS, *' \n"{}Ω'])) + answer[at + cut :]
    size = data.draw(strategies.integers(1, 9))
    whole = read(FORMATS[name], [answer])
    assert read(FORMATS[name], [answer[at : at + size] for at in range(0, len(answer), size)]) == whole
    for word in ("Oslo", "Hm."):
        assert (word in answer) <= (word in repr(whole))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": "string"}, "null", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/points"}, "[[1, 2.5]]", [[1, 2.5]]),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, value):
    tool = Tool("f", {"properties": {"x": schema}, "$defs": {"points": {"type": "array"}}})
    answer = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert repr(read(FORMATS["qwen3.5"], answer, [tool])[2]) == repr((("f", {"x": value}),))


def test_a_prompt_may_open_the_thought_or_close_it():
    assert read(FORMATS["qwen3"].after("assistant\n<think>\n"), "Hm.\n</think>\n\nYes") == ("Hm.", "Yes", ())
    assert FORMATS["qwen3"].after("<think>\n\n</think>\n\n").thinking is None


def test_text_is_passed_on_as_soon_as_it_cannot_be_a_mark():
    reader = ReplyReader(FORMATS["qwen3"], [Tool("f", {})])
    said = [reader.add(piece) for piece in ("<thi", "nk>a", " <", "b</think>", "c <tool", "s")]
    texts = [("reasoning", "a"), ("reasoning", " <b"), ("content", "c"), ("content", " <tools")]
    assert said == [[], [Text(*texts[0])], [], *([Text(*text)] for text in texts[1:])]
