"""The grammar of an answer allows what a family's models write, and nothing that breaks the request."""

import pytest
from serve.families import FAMILIES, JSON, TOOLS, WEATHER, allows, read

from wootz.llm.text.reply_formats import ReplyFormat
from wootz.llm.text.reply_grammar import reply_grammar
from wootz.llm.text.tool import Tool

FINAL = "<|channel|>final<|message|>"
each_family = pytest.mark.parametrize("name", FAMILIES)


@each_family
@pytest.mark.parametrize("with_marks", [True, False])
def test_a_required_call(name, with_marks):
    def passes(answer, tools=TOOLS, **options):
        return allows(format, answer, with_marks, tools=tools, must_call=True, **options)

    format, (_, answer, calls, _) = ReplyFormat.of(FAMILIES[name].clues), FAMILIES[name]
    assert passes(answer)
    assert passes(answer, is_parallel=False) == (len(calls) == 1)
    assert not passes(answer, TOOLS[1:])
    for old, new in (("weather", "whether"), ("city", "town"), ("2", "2.5"), (answer, "Rain."), (answer, "")):
        assert not passes(answer.replace(old, new))


@each_family
@pytest.mark.parametrize("with_marks", [True, False])
def test_text_is_free_but_a_call_is_not(name, with_marks):
    format, answer = ReplyFormat.of(FAMILIES[name].clues), FAMILIES[name].answer
    assert allows(format, answer, with_marks, tools=TOOLS)
    assert allows(format, FINAL * (name == "gpt-oss") + "Rain, and 1 < 2.", with_marks, tools=TOOLS)
    assert not allows(format, answer.replace("2", "2.5"), with_marks, tools=TOOLS)


@each_family
def test_a_schema_holds_the_content_and_leaves_thinking_and_calls_free(name):
    format = ReplyFormat.of(FAMILIES[name].clues)
    thought = f"{format.thinking.opening}No {{ yet.{format.thinking.closing}" if format.thinking else ""
    lead = thought + f"<|start|>assistant{FINAL}" * (name == "gpt-oss")
    assert allows(format, lead + JSON, schema=WEATHER)
    assert not allows(format, lead + '{"days": 2}', schema=WEATHER)
    assert allows(format, FAMILIES[name].answer, schema=WEATHER, tools=TOOLS)


@each_family
def test_a_strict_tool_is_held_to_a_keyword_or_refused(name):
    format, answer = ReplyFormat.of(FAMILIES[name].clues), FAMILIES[name].answer
    schema = WEATHER | {"properties": WEATHER["properties"] | {"city": {"type": "string", "pattern": "^Bergen$"}}}
    if '"Oslo"' in answer:
        assert not allows(format, answer, tools=[Tool("weather", schema, True), TOOLS[1]], must_call=True)
    else:
        with pytest.raises(ValueError, match="is strict, but this model's format cannot hold it to 'pattern'"):
            reply_grammar(format, {}, tools=[Tool("weather", schema, True)])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("glm4.7", '<tool_call>tree<arg_key>kids</arg_key><arg_value>[{"kids": [{"n": 1}]}]</arg_value></tool_call>'),
        ("gemma4", "<|tool_call>call:tree{kids:[{kids:[{n:1}]}]}<tool_call|>"),
    ],
)
def test_an_argument_may_refer_to_the_whole_schema(name, answer):
    properties = {"kids": {"type": "array", "items": {"$ref": "#"}}, "n": {"type": "integer"}}
    tools = [Tool("tree", {"type": "object", "properties": properties}, True)]
    format = ReplyFormat.of(FAMILIES[name].clues)
    assert allows(format, answer, tools=tools, must_call=True)
    assert not allows(format, answer.replace("1", "true"), tools=tools, must_call=True)


@each_family
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/weather", "$defs": {"weather": WEATHER}},
        {"anyOf": [{"properties": {"zip": {"type": "integer"}}, "required": ["zip"]}, WEATHER]},
        {"properties": WEATHER["properties"], "anyOf": [{"required": ["city"]}, {"required": ["days"]}]},
    ],
    ids=["reference", "alternatives", "either is required"],
)
def test_the_parameters_may_point_to_other_schemas(name, schema):
    format, (_, answer, calls, _) = ReplyFormat.of(FAMILIES[name].clues), FAMILIES[name]
    tools = [Tool("weather", {"type": "object", **schema}), TOOLS[1]]
    assert allows(format, answer, tools=tools, must_call=True)
    assert not allows(format, answer.replace("2", "2.5"), tools=tools, must_call=True)
    assert read(format, [answer], tools)[2] == calls
    assert read(format, [answer.replace("Oslo", "7")], tools)[2][0][1]["city"] == "7"


@pytest.mark.parametrize(
    ("properties", "cause"),
    [
        ({"a": {"$ref": "#/properties/a"}}, "over 16 references in a row"),
        ({"a": {"$ref": "#/nowhere"}}, "which is not in it"),
        ({"a": {"enum": [*range(5000)]}}, "over 4096 alternatives"),
        ({f"a{n}": {"type": "array", "items": {"$ref": "#"}} for n in range(300)}, "a grammar of more than"),
        ({"a": {"type": "string", "maxLength": "3"}}, "needs whole numbers"),
        ([], "needs an object as 'properties'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_makes_no_grammar(properties, cause):
    with pytest.raises(ValueError, match=cause):
        reply_grammar(ReplyFormat.of(FAMILIES["qwen3.5"].clues), {}, tools=[Tool("f", {"properties": properties})])
