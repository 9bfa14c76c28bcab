"""Chat templates, rendered as transformers does. One comes with the model, so it runs in a sandbox, on a budget."""

import re
from collections.abc import Mapping
from datetime import datetime

from wootz.llm.text import sandbox
from wootz.llm.text.messages import Message, require_unicode

MAX_SECONDS = 5.0  # of the processor's time. Published templates take milliseconds.
MAX_MEMORY = 2**26  # bytes, beyond room for copies of the messages


def render(template: str, messages: list[Message], special: Mapping[str, str]) -> str:
    """Gives the text of a conversation, up to where the assistant's answer starts."""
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
    variables = {"tools": None, "documents": None, "add_generation_prompt": True, **special, "messages": messages}
    arguments = {"template": template, "variables": variables, "now": datetime.now().isoformat()}
    try:
        return require_unicode(sandbox.run("render", arguments, seconds=MAX_SECONDS, memory=MAX_MEMORY))
    except ValueError as error:
        raise ValueError(f"the model's chat template failed: {error}") from None
