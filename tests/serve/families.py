"""For each format of tool calls: a template that shows it, and an answer as such a model writes it."""

import functools
import json
from typing import NamedTuple

import llguidance
import tokenizers
from llm.samples import tiny_tokenizer

from wootz.llm.text.reply import ReplyReader
from wootz.llm.text.reply_grammar import reply_grammar
from wootz.llm.text.tool import Call, Tool

_MARKS = (
    "<think> </think> <tool_call> </tool_call> <|tool_call|> <|python_tag|> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] "
    "[/THINK] <arg_key> </arg_key> <arg_value> </arg_value> <|tool_call> <tool_call|> <|channel> <channel|> "
    '<|"|> <|start|> <|channel|> <|message|> <|constrain|> <|end|>'
)
MARKS = _MARKS.split()
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [Tool("weather", WEATHER), Tool("now", {"type": "object", "properties": {}})]
OSLO, NOW = ("weather", {"city": "Oslo", "days": 2}), ("now", {})
JSON = '{"city": "Oslo", "days": 2}'


class Family(NamedTuple):
    clues: str  # what its template holds
    answer: str
    calls: tuple = (OSLO, NOW)
    reasoning: str = ""


FAMILIES = {
    "qwen3": Family(
        "tools <tool_call> </think>",
        f'<think>\nHm.\n</think>\n\n<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
        reasoning="Hm.",
    ),
    "qwen3.5": Family(
        "tools <tool_call> <parameter=",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "llama": Family('tools "parameters": dictionary', f'{{"name": "weather", "parameters": {JSON}}}', (OSLO,)),
    "mistral": Family(
        "tools [TOOL_CALLS] [ARGS] [THINK]",
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}",
        reasoning="Hm.",
    ),
    "mistral-nemo": Family(
        "tools [TOOL_CALLS]",
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]',
    ),
    "granite3": Family(
        "tools <|tool_call|>",
        f'<|tool_call|>[{{"name": "weather", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]',
    ),
    "gemma4": Family(
        "tools <|tool_call> <|channel>thought",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
        reasoning="Hm.",
    ),
    "glm4.6": Family(
        "tools <tool_call> <arg_key> </think>",
        "\n<think>Hm.</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
        reasoning="Hm.",
    ),
    "glm4.7": Family(
        "tools <tool_call> <arg_key></arg_key><arg_value>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    "gpt-oss": Family(
        "tools <|channel|>analysis <|channel|>commentary <|channel|>final<|message|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{JSON}",
        (OSLO,),
        "Hm.",
    ),
}


def read(format, pieces, tools=TOOLS):
    """Gives the reasoning, the content and the calls of an answer."""
    reader = ReplyReader(format, tools)
    parts = [part for piece in pieces for part in reader.add(piece)] + reader.add("", is_last=True)
    calls = tuple((part.name, json.loads(part.arguments)) for part in parts if isinstance(part, Call))
    texts = [part for part in parts if not isinstance(part, Call)]
    return *("".join(text for its, text in texts if its == kind) for kind in ("reasoning", "content")), calls


@functools.cache
def codec(with_marks=True):
    """The tiny tokenizer, in which each mark is one token, or else is spelled out."""
    codec = tokenizers.Tokenizer.from_str(tiny_tokenizer().to_str())
    codec.add_special_tokens(MARKS if with_marks else [])
    return codec


@functools.cache
def _guide(with_marks):
    return llguidance.LLTokenizer(codec(with_marks).to_str(), eos_token=2, slices=[])


def allows(format, answer, with_marks=True, **options):
    marks = {mark: codec().token_to_id(mark) for mark in MARKS if with_marks}
    matcher = llguidance.LLMatcher(_guide(with_marks), reply_grammar(format, marks, **options), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(codec(with_marks).encode(answer).ids) and matcher.is_accepting()
