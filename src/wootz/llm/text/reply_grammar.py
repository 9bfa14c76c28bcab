"""The grammar of a chat model's whole answer: any thinking, and then tool calls, JSON or free text."""

from collections.abc import Mapping, Sequence

from wootz.llm.text.lark import ANY_TEXT, Lark, Schema, one_of
from wootz.llm.text.reply_formats import CallFormat, ReplyFormat
from wootz.llm.text.tool import Tool

_SPACE = r"/[ \n]{1,2}/?"
_NOT_AN_OBJECT = r"/\s*[^\s{](?s:.*)/"


def reply_grammar(
    format: ReplyFormat,
    marks: Mapping[str, int],
    *,
    schema: Schema | None = None,
    is_strict: bool = True,
    tools: Sequence[Tool] = (),
    must_call: bool = False,
    is_parallel: bool = True,
) -> str:
    """Gives a grammar for calls of these tools, or unless it `must_call` for content, which follows any `schema`."""
    lark, ways = Lark(marks), []
    final = lark.literal(format.channels.final) if format.channels else ""
    if format.calls and tools:
        calls = _after_opening(lark, format.calls, tools, is_parallel and not format.calls.is_single)
        opening = format.calls.opening
        if must_call or schema is not None or format.channels or not opening:
            ways.append(f"{lark.literal(opening)} {calls}")
        else:  # text may lead up to them
            mark, gap = opening.rstrip(), opening.removeprefix(opening.rstrip())
            openings = one_of(lark.until(each) for each in (mark, *format.calls.other_openings))
            ways.append(f"{openings} {lark.literal(gap)} {calls}")
    if not must_call:
        is_bare = format.calls is not None and not format.calls.opening
        text = lark.rule(_NOT_AN_OBJECT if is_bare else ANY_TEXT) + "?"
        ways.append(f"{final} {text if schema is None else lark.json(schema, is_strict)}")
    return lark.text(f"{_thought(lark, format)} {one_of(ways)}")


def _thought(lark: Lark, format: ReplyFormat) -> str:
    if not format.thinking:
        return ""
    rest = lark.until(format.thinking.closing)
    rest += f" {lark.literal(format.channels.next_message) if format.channels else _SPACE}"
    if format.starts_in_thought:
        return rest
    return f"({'' if format.channels else _SPACE} {lark.literal(format.thinking.opening)} {rest})?"


def _after_opening(lark: Lark, format: CallFormat, tools: Sequence[Tool], is_parallel: bool) -> str:
    call = lark.rule(one_of(format.syntax.rule(lark, tool) for tool in tools))
    if format.is_list:
        return f'"[" {call} (", " {call})* "]"' if is_parallel else f'"[" {call} "]"'
    first = f"{call} {lark.literal(format.closing)}"
    return f'{first} ("\\n"? {lark.literal(format.opening)} {first})*' if is_parallel else first
