"""The messages of a conversation, checked: they hold text, as a string or as a list of parts."""

from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]
TEXT_ONLY = "prompt needs to hold only text"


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
    role, content = entry.get("role"), entry.get("content")
    if not isinstance(role, str) or not isinstance(content, str | list | tuple):
        needs = "a string as 'role' and as 'content', or there a list of text parts"
        raise ValueError(f"a message needs {needs}, got {entry!r:.60}")
    if entry.get("images"):  # where Ollama's clients put them
        raise ValueError(f"{TEXT_ONLY}, got a message with 'images'")
    require_unicode(role)
    content = require_unicode(content) if isinstance(content, str) else [_as_text_part(part) for part in content]
    return {**entry, "content": content}


def _as_text_part(part: Any) -> dict[str, Any]:
    if isinstance(part, Mapping) and part.get("type", "text") != "text":
        raise ValueError(f"{TEXT_ONLY}, got a part of type {part['type']!r:.60}")
    if not isinstance(part, Mapping) or "type" not in part or not isinstance(part.get("text"), str):
        raise ValueError(f"{TEXT_ONLY}, in parts like {{'type': 'text', 'text': 'Hello'}}, got {part!r:.60}")
    require_unicode(part["text"])
    return dict(part)
