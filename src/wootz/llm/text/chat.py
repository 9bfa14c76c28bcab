"""Chat templates, rendered as transformers does. One comes with the model, so it runs in a sandbox, on a budget."""

import functools
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from wootz.llm.text.messages import Message, require_unicode

MAX_SECONDS = 5.0  # of the processor's time. Published templates take milliseconds.
_OWN_TEXT = 2**20  # characters, beyond a few copies of the messages
_LONGEST_INTEGER = 2**16  # bits
# These tags of transformers only mark what the assistant wrote.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class _Budget(NamedTuple):
    deadline: float
    length: int


_budget: ContextVar[_Budget] = ContextVar("budget")


def render(template: str, messages: list[Message], special: Mapping[str, str]) -> str:
    """The text of a conversation, up to where the assistant's answer starts."""
    if not template:
        raise ValueError("the model has no chat template: give it plain text (on the command line, --raw)")
    if any(isinstance(message["content"], list) for message in messages):
        messages = _with_parts_joined(template, messages, special)
    return _run(template, messages, special)


def _with_parts_joined(template: str, messages: list[Message], special: Mapping[str, str]) -> list[Message]:
    """Joins a message's parts into a string, unless the template reads them itself.

    One that expects a string would fail on a list, print it or drop it. A trial with marks for texts tells.
    """

    def mark(turn: int, part: int) -> str:
        return f"(part\\{turn}.{part})"  # a printed list would show the backslash twice

    def marked(turn: int, message: Message) -> Message:
        if isinstance(parts := message["content"], str):
            return message
        return message | {"content": [part | {"text": mark(turn, index)} for index, part in enumerate(parts)]}

    try:
        trial = _run(template, [marked(turn, message) for turn, message in enumerate(messages)], special)
    except ValueError:
        trial = ""
    shown = set(re.findall(r"\(part\\\d+\.\d+\)", trial))

    def readable(turn: int, message: Message) -> Message:
        parts = message["content"]
        if isinstance(parts, str) or (parts and all(mark(turn, index) in shown for index in range(len(parts)))):
            return message
        return message | {"content": "".join(part["text"] for part in parts)}

    return [readable(turn, message) for turn, message in enumerate(messages)]


def _run(template: str, messages: list[Message], special: Mapping[str, str]) -> str:
    variables = {"tools": None, "documents": None, "add_generation_prompt": True, **special}
    try:
        program = _compile(template)
        _budget.set(_Budget(time.thread_time() + MAX_SECONDS, _OWN_TEXT + 8 * len(repr(messages))))
        return require_unicode(program.render(messages=messages, **variables))
    except Exception as error:  # a template is a program, which can fail in any way
        raise ValueError(f"the model's chat template failed: {str(error) or type(error).__name__}") from None


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    from jinja2 import nodes, pass_context
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox: Any = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json  # Jinja's own escapes HTML
    sandbox.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    del sandbox.globals["lipsum"]  # a loop that the budget would not see

    # A filter that takes the context is never run while compiling, when there is no budget yet.
    sandbox.filters["_checked"] = pass_context(lambda _, value: _checked(value))
    sandbox.filters["_each_checked"] = pass_context(lambda _, values: _each_checked(values))
    sandbox.intercepted_binops = frozenset(["+", "*", "**"])
    sandbox.binop_table |= {"+": lambda left, right: _checked(left + right), "*": _multiply, "**": _power}
    sandbox.concat = _join

    def through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)

    tree = sandbox.parse(_GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template))
    for node in list(tree.find_all((nodes.For, nodes.Assign, nodes.Call, nodes.Filter))):
        if isinstance(node, nodes.For):
            node.iter = through("_each_checked", node.iter)
        elif isinstance(node, nodes.Assign):
            node.node = through("_checked", node.node)
        else:
            node.args = [through("_checked", argument) for argument in node.args]
    return sandbox.from_string(tree.set_environment(sandbox))


def _spend(length: int) -> None:
    budget = _budget.get()
    if time.thread_time() > budget.deadline:
        raise ValueError(f"it ran for more than {MAX_SECONDS:g} seconds")
    if length > budget.length:
        raise ValueError(f"it made a text or list longer than {budget.length}")


def _checked(value: Any) -> Any:
    _spend(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _each_checked(values: Iterable[Any]) -> Iterator[Any]:
    return map(_checked, values)


def _join(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        _spend(length := length + len(piece))
        kept.append(piece)
    return "".join(kept)


def _multiply(left: Any, right: Any) -> Any:
    for count, repeated in ((left, right), (right, left)):
        if isinstance(count, int) and isinstance(repeated, str | list | tuple):
            _spend(count * len(repeated))
    if isinstance(left, int) and isinstance(right, int):
        _require_bits(left.bit_length() + right.bit_length())
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _require_bits(base.bit_length() * exponent)
    return base**exponent


def _require_bits(bits: int) -> None:
    if bits > _LONGEST_INTEGER:
        raise ValueError(f"it made an integer longer than {_LONGEST_INTEGER} bits")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
