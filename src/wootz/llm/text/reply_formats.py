"""How each family marks its thinking and its tool calls. A model's chat template tells which row is its own."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wootz.llm.text.call_syntax import BareKeys, JsonObject, NameThenJson, Syntax, Tagged
from wootz.llm.text.messages import Message
from wootz.llm.text.tool import as_json

ID_LENGTH = 9  # of a call's id. Mistral's templates take no other.


class Thinking(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, the `syntax` and `closing`, as a template writes them.

    Without a closing, it runs to the next opening or the end. Without an opening, it is the whole answer.
    """

    opening: str
    syntax: Syntax
    closing: str = ""
    other_openings: tuple[str, ...] = ()  # which the models write too
    is_list: bool = False  # one opening stands before a JSON list of all the calls
    is_single: bool = False  # the template takes only one call in a message


@dataclass(frozen=True)
class Channels:
    """In gpt-oss's Harmony format, an answer is several messages, each with a header that names its channel."""

    next_message: str = "<|start|>assistant"
    final: str = "<|channel|>final<|message|>"
    others: tuple[str, ...] = (
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|>",
    )


_HARMONY_HEADER = r"(?:<\|channel\|>\w+)?\s*(?:<\|constrain\|>)?\s*\w*<\|message\|>"
# By a text that only such a template holds. The first that is found counts.
_CALLS = {
    # gpt-oss
    "<|channel|>commentary": CallFormat(
        "<|channel|>commentary to=functions.",
        NameThenJson(" <|constrain|>json<|message|>", _HARMONY_HEADER),
        other_openings=("<|channel|>analysis to=functions.", "to=functions."),
        is_single=True,
    ),
    # Gemma 4
    "<|tool_call>": CallFormat("<|tool_call>", BareKeys('<|"|>'), "<tool_call|>"),
    # GLM 4.7, and then 4.5 and 4.6
    "</arg_key><arg_value>": CallFormat(
        "<tool_call>", Tagged("{}", "<arg_key>{}</arg_key><arg_value>", "</arg_value>"), "</tool_call>"
    ),
    "<arg_key>": CallFormat(
        "<tool_call>", Tagged("{}\n", "<arg_key>{}</arg_key>\n<arg_value>", "</arg_value>\n"), "</tool_call>"
    ),
    # Qwen3-Coder, Qwen3.5, Nemotron 3
    "<parameter=": CallFormat(
        "<tool_call>\n",
        Tagged("<function={}>\n", "<parameter={}>\n", "\n</parameter>\n", "</function>"),
        "\n</tool_call>",
    ),
    # Granite 3
    "<|tool_call|>": CallFormat("<|tool_call|>", JsonObject(), other_openings=("<tool_call>",), is_list=True),
    # Qwen2.5, Qwen3, Granite 4, SmolLM3
    "<tool_call>": CallFormat("<tool_call>\n", JsonObject(), "\n</tool_call>"),
    # Mistral since Small 3.2, and then before it
    "[ARGS]": CallFormat("[TOOL_CALLS]", NameThenJson("[ARGS]", r"(?:\[CALL_ID\]\w*)?\[ARGS\]")),
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", JsonObject(), is_list=True),
    # Llama 3.1 to 3.3
    '"parameters": dictionary': CallFormat(
        "", JsonObject("parameters"), other_openings=("<|python_tag|>",), is_single=True
    ),
}
_THINKING = {
    "<|channel|>analysis": Thinking("<|channel|>analysis<|message|>", "<|end|>"),
    "<|channel>thought": Thinking("<|channel>thought", "<channel|>"),
    "[THINK]": Thinking("[THINK]", "[/THINK]"),
    "think>": Thinking("<think>", "</think>"),
}


@dataclass(frozen=True)
class ReplyFormat:
    thinking: Thinking | None = None
    calls: CallFormat | None = None
    channels: Channels | None = None
    starts_in_thought: bool = False

    @classmethod
    def of(cls, template: str) -> "ReplyFormat":
        return cls(
            next((thinking for clue, thinking in _THINKING.items() if clue in template), None),
            next((calls for clue, calls in _CALLS.items() if clue in template and "tools" in template), None),
            Channels() if Channels.final in template else None,
        )

    def after(self, prompt_end: str) -> "ReplyFormat":
        """Gives the format of the answer to one prompt, which may have opened a thought, or closed an empty one."""
        if self.thinking and prompt_end.rstrip().endswith(self.thinking.closing):
            return replace(self, thinking=None)
        opens = self.thinking is not None and prompt_end.rstrip().endswith(self.thinking.opening)
        return replace(self, starts_in_thought=opens)

    def history(self, messages: Sequence[Message], template: str) -> list[Message]:
        """Gives the messages with their earlier calls in the form that the template can show."""
        messages = list(messages)
        if self.calls and "[TOOL_CALLS]" in self.calls.opening:
            messages = [_with_short_ids(message) for message in messages]
        if self.calls and self.calls.is_single:
            messages = _one_call_each(messages)
        if self.channels:
            messages = [_with_one_text(message) for message in messages]
        if self.calls and isinstance(self.calls.syntax, JsonObject) and "tool_calls" not in template:
            messages = [_with_calls_as_text(message, self.calls) for message in messages]
        return messages


def _with_short_ids(message: Message) -> Message:
    def short(name: str) -> str:
        is_short = len(name) == ID_LENGTH and name.isalnum()
        return name if is_short else hashlib.sha256(name.encode()).hexdigest()[:ID_LENGTH]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Gives each of a message's calls a turn of its own, just before its result. The first takes the text."""
    turns: list[Message] = []
    waiting: dict[str, Message] = {}
    caller: Message = {}
    for message in messages:
        if call := waiting.pop(message.get("tool_call_id", ""), None):
            turns.append(caller | {"tool_calls": [call]})
            caller = {"role": "assistant"}
        elif waiting:
            break
        if len(calls := message.get("tool_calls", [])) > 1:
            caller, waiting = message, {call["id"]: call for call in calls}
        else:
            turns.append(message)
    if waiting:
        raise ValueError(f"tool call {min(waiting)!r:.60} needs its result in the messages that follow it")
    return turns


def _with_one_text(message: Message) -> Message:
    """Beside a call, gpt-oss's template takes thinking or content, and shows either as thinking."""
    if not (message.get("tool_calls") and message.get("thinking") and message.get("content")):
        return message
    return message | {"thinking": f"{message['thinking']}\n\n{_content(message)}", "content": ""}


def _with_calls_as_text(message: Message, format: CallFormat) -> Message:
    """Granite 3's template and SmolLM3's show only a message's content."""
    if not (calls := [call["function"] for call in message.get("tool_calls", [])]):
        return message
    written = [format.opening + as_json(each) + format.closing for each in ([calls] if format.is_list else calls)]
    return message | {"content": "\n".join(filter(None, [_content(message), *written]))}


def _content(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
