"""The ways in which models write a tool's name and arguments. Each can be read, and can be given as a grammar."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from wootz.llm.text.lark import Lark, Schema, one_of
from wootz.llm.text.tool import Tool, as_json

Tools = Mapping[str, Tool]  # by name
Calls = list[tuple[Any, Any]]  # names and arguments, not yet checked
_NAME = r"[\w.-]+"
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them, and so as models learn them
_KINDS = {bool: {"boolean"}, int: {"integer", "number"}, float: {"integer", "number"}, type(None): {"null"}}
_KINDS |= {list: {"array"}, dict: {"object"}, str: set()}


class OpenStringError(ValueError):
    """The text ends within a string, so the mark that seemed to end the call may be part of an argument."""


class Syntax(Protocol):
    @property
    def shows_its_end(self) -> bool:
        """Whether a whole call can be told from part of one, without the mark that closes it."""

    def read(self, text: str, tools: Tools) -> tuple[Calls, str]:
        """Gives the calls that the text starts with, and the text after them. Anything else is a ValueError."""

    def rule(self, lark: Lark, tool: Tool) -> str:
        """Gives an expression for one call of this tool."""


@dataclass(frozen=True)
class JsonObject:
    """Calls look like `{"name": "weather", "arguments": {"city": "Oslo"}}`, alone or in a list."""

    key: str = "arguments"
    shows_its_end = True

    def read(self, text: str, tools: Tools) -> tuple[Calls, str]:
        value, rest = _leading_json(text)
        objects = value if isinstance(value, list) else [value]
        while more := re.match(r'\s*;?\s*(?=\{\s*"name")', rest):  # Llama's way to make several
            value, rest = _leading_json(rest[more.end() :])
            objects.append(value)
        return [self._call(each) for each in objects], rest

    def _call(self, value: Any) -> tuple[Any, Any]:
        if not isinstance(value, dict) or value.keys() - {"name", "arguments", "parameters", "id", "type"}:
            raise ValueError("not a call")
        arguments = value.get("arguments", value.get("parameters", {}))
        return value.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments

    def rule(self, lark: Lark, tool: Tool) -> str:
        head = lark.literal(f'{{"name": {as_json(tool.name)}, "{self.key}": ')
        return f'{head} {tool.json_rule(lark, tool.parameters)} "}}"'


@dataclass(frozen=True)
class NameThenJson:
    """Calls look like `weather[ARGS]{"city": "Oslo"}`."""

    usual: str  # what stands between the two
    pattern: str  # all that may stand there
    shows_its_end = True

    def read(self, text: str, tools: Tools) -> tuple[Calls, str]:
        head = _match(rf"\s*({_NAME})(?:{self.pattern})", text)
        arguments, rest = _leading_json(text[head.end() :])
        return [(head[1], arguments)], rest

    def rule(self, lark: Lark, tool: Tool) -> str:
        return f"{lark.literal(tool.name + self.usual)} {tool.json_rule(lark, tool.parameters)}"


@dataclass(frozen=True)
class Tagged:
    """Each argument stands between tags. A string has no quotes, so only the schema tells 1 from "1".

    The fields are as a template writes them, with `{}` for a name. A reader does without their newlines.
    """

    head: str
    key: str
    value_end: str
    tail: str = ""

    @property
    def shows_its_end(self) -> bool:
        return bool(self.tail)

    def read(self, text: str, tools: Tools) -> tuple[Calls, str]:
        head = _match(r"\s*" + _loosely(self.head, _NAME), text)
        if head[1] not in tools:
            raise ValueError("not a tool")
        tool, arguments, rest = tools[head[1]]._replace(is_strict=False), {}, text[head.end() :]
        listed = [entry for branch in tool.branches(tool.parameters) for entry in tool.properties(branch)]
        while key := re.match(r"\s*" + _loosely(self.key, "[^<>]+"), rest):
            value, end, rest = rest[key.end() :].partition(self.value_end.strip())
            if not end:
                raise OpenStringError
            if self.key.endswith("\n"):
                value = value.removeprefix("\n").removesuffix("\n")
            schemas = [schema for name, schema, _ in listed if name == key[1]]
            arguments[key[1]] = _typed(value, tool.branches({"anyOf": schemas}))
        _match(rf"{_loosely(self.tail)}\Z", rest.strip())
        return [(tool.name, arguments)], ""

    def rule(self, lark: Lark, tool: Tool) -> str:
        return one_of(self._call(lark, tool, branch) for branch in tool.branches(tool.parameters))

    def _call(self, lark: Lark, tool: Tool, parameters: Schema) -> str:
        tool.require_only(parameters, "properties", "required", "additionalProperties")
        words = [lark.literal(self.head.format(tool.name))]
        for name, schema, is_required in tool.properties(parameters):
            pair = f"{lark.literal(self.key.format(name))} {self._value(lark, tool, schema)}"
            words.append(pair if is_required else f"({pair})?")
        return " ".join([*words, lark.literal(self.tail)])

    def _value(self, lark: Lark, tool: Tool, schema: Any) -> str:
        ways = []
        for branch in tool.branches(schema):
            if "const" in branch:
                value = branch["const"]
                ways.append(lark.literal((value if isinstance(value, str) else as_json(value)) + self.value_end))
            elif branch["type"] == "string":
                ways.append(lark.until(self.value_end, tool.string_pattern(branch)))
            else:
                ways.append(f"{tool.json_rule(lark, branch)} {lark.literal(self.value_end)}")
                if branch["type"] == "boolean" and self.key.endswith("\n"):
                    ways += [lark.literal(word + self.value_end) for word in ("True", "False")]
        return one_of(ways)


@dataclass(frozen=True)
class BareKeys:
    """Calls look like `call:weather{city:<|"|>Oslo<|"|>,days:2}`: keys have no quotes, and strings no escapes."""

    quote: str
    shows_its_end = True

    def read(self, text: str, tools: Tools) -> tuple[Calls, str]:
        head = _match(rf"\s*call:({_NAME})", text)
        parts = text[head.end() :].split(self.quote)
        if len(parts) % 2 == 0:
            raise OpenStringError
        parts[1::2] = map(as_json, parts[1::2])
        parts[::2] = map(_with_quoted_keys, parts[::2])
        return [(head[1], json.loads("".join(parts)))], ""

    def rule(self, lark: Lark, tool: Tool) -> str:
        return f"{lark.literal(f'call:{tool.name}')} {_BareKeysRules(lark, tool, self.quote).value(tool.parameters)}"


class _BareKeysRules:
    def __init__(self, lark: Lark, tool: Tool, quote: str) -> None:
        self._lark, self._tool, self._quote = lark, tool, quote
        self._names: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:  # a schema may hold itself
            self._names[key] = name = self._lark.declare()
            self._lark.define(name, one_of(map(self._branch, self._tool.branches(schema))))
        return self._names[key]

    def _branch(self, schema: Schema) -> str:
        lark, tool = self._lark, self._tool
        if "const" in schema:
            return lark.literal(self._written(schema["const"]))
        if schema["type"] == "string":
            return f"{lark.literal(self._quote)} {lark.until(self._quote, tool.string_pattern(schema))}"
        if schema["type"] == "array":
            return self._array(schema)
        return self._object(schema) if schema["type"] == "object" else tool.json_rule(lark, schema)

    def _written(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(self._written, value))}]"
        if isinstance(value, dict):
            return f"{{{','.join(f'{key}:{self._written(value[key])}' for key in sorted(value))}}}"
        return self._quote + value + self._quote if isinstance(value, str) else as_json(value)

    def _array(self, schema: Schema) -> str:
        self._tool.require_only(schema, "items", "minItems", "maxItems")
        item, more = self.value(schema.get("items", {})), self._tool.counts(schema, "minItems", "maxItems", less=1)
        if schema.get("maxItems") == 0:
            return '"[" "]"'
        others = "" if more == "0,0" else f'("," {item}){{{more}}}'
        return f'"[" ({item} {others}){"" if schema.get("minItems") else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        lark = self._lark
        self._tool.require_only(schema, "properties", "required", "additionalProperties")
        # The template lists them in this order.
        properties = sorted(self._tool.properties(schema), key=lambda entry: entry[0].lower())
        if not properties and (values := schema.get("additionalProperties", {})) is not False:
            pair = rf"/[\w.-]+:/ {self.value(values)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # From each property on: `first` where none has come before it, and `later` after one has.
        first = later = '"}"'
        for name, inner, is_required in reversed(properties):
            pair = f"{lark.literal(f'{name}:')} {self.value(inner)} {later}"
            first = lark.rule(pair if is_required else f"{pair} | {first}")
            later = lark.rule(f'"," {pair}' if is_required else f'"," {pair} | {later}')
        return f'"{{" {first}'


def _match(pattern: str, text: str) -> re.Match[str]:
    if not (found := re.match(pattern, text)):
        raise ValueError("not a call")
    return found


def _leading_json(text: str) -> tuple[Any, str]:
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text)  # models put raw newlines into strings
    except json.JSONDecodeError as error:
        raise (OpenStringError if error.msg.startswith("Unterminated string") else ValueError)(error.msg) from None
    return value, text[end:]


def _loosely(written: str, name: str = "") -> str:
    """Gives a pattern for these tags, with `name` in the place of `{}`, and any white space between two of them."""
    tags = re.split(r"(?<=>)\s*(?=<)", written.strip())
    return r"\s*".join(re.escape(tag).replace(r"\{\}", f"({name})") for tag in tags)


def _typed(text: str, branches: list[Schema]) -> Any:
    """Gives the text as the JSON value that it spells if the schema allows one of that kind, and else as it is."""
    if any(branch.get("const") == text for branch in branches):
        return text
    try:
        value = json.loads(_FROM_PYTHON.get(text.strip(), text))
        as_json(value)
    except ValueError:
        return text
    kinds = _KINDS[type(value)]
    is_allowed = any(each["const"] == value if "const" in each else str(each["type"]) in kinds for each in branches)
    return value if is_allowed else text


def _with_quoted_keys(text: str) -> str:
    text = re.sub(r"(?<=[{,])([^{}\[\],:]+):", lambda key: as_json(key[1].strip().strip('"')) + ":", text)
    return re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", text)
