"""The messages of a conversation, checked: they hold text, as a string or as a list of parts, or tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]
TEXT_ONLY = "prompt needs to hold only text"
Tools = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any]  # what a chat template sees beside the messages
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The first two have their own arguments. The others are options of transformers, which no template reads.
_NO_VARIABLES = ("messages", "tools", "chat_template", "continue_final_message")


def as_variables(tools: Tools | None, chat_template_kwargs: Variables | None) -> Variables:
    given = {} if chat_template_kwargs is None else chat_template_kwargs
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"chat_template_kwargs needs to be a dict with strings as keys, got {given!r:.60}")
    if key := next((key for key in _NO_VARIABLES if key in given), None):
        raise ValueError(f"chat_template_kwargs cannot set {key!r}")
    if tools is None:
        return given
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise TypeError(f"tools needs to be a list of dicts, each a tool's JSON schema, got {tools!r:.60}")
    return {**given, "tools": tools}


def as_messages(prompt: Any) -> list[Message]:
    if not isinstance(prompt, list | tuple) or not all(isinstance(entry, Mapping) for entry in prompt):
        raise TypeError(f"prompt needs to be a string or a list of messages, got {prompt!r:.60}")
    if not prompt:
        raise ValueError("prompt needs at least one message, got an empty list")
    return [_as_message(entry) for entry in prompt]


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"prompt needs to be valid Unicode, got {text[error.start]!r}") from None
    return text


def _as_message(entry: Mapping[str, Any]) -> Message:
    # As in transformers, a null is an absence: a template would print it.
    message = {key: value for key, value in entry.items() if value is not None}
    role, content, calls = entry.get("role"), entry.get("content"), entry.get("tool_calls")
    if not isinstance(role, str) or not (isinstance(content, str | list | tuple) or (content is None and calls)):
        needs = "a string as 'role' and as 'content', or there a list of text parts, or null beside 'tool_calls'"
        raise ValueError(f"a message needs {needs}, got {entry!r:.60}")
    if not isinstance(calls, list | tuple | None):
        raise ValueError(f"a message needs a list as 'tool_calls', got {calls!r:.60}")
    if entry.get("images"):  # where Ollama's clients put them
        raise ValueError(f"{TEXT_ONLY}, got a message with 'images'")
    require_unicode(role)
    if isinstance(content, str):
        require_unicode(content)
    elif content is not None:
        message["content"] = [_as_text_part(part) for part in content]
    # Templates know the reasoning by two names, and as in transformers it comes under both.
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _as_text_part(part: Any) -> dict[str, Any]:
    if isinstance(part, Mapping) and part.get("type", "text") != "text":
        raise ValueError(f"{TEXT_ONLY}, got a part of type {part['type']!r:.60}")
    if not isinstance(part, Mapping) or "type" not in part or not isinstance(part.get("text"), str):
        raise ValueError(f"{TEXT_ONLY}, in parts like {{'type': 'text', 'text': 'Hello'}}, got {part!r:.60}")
    require_unicode(part["text"])
    return dict(part)
