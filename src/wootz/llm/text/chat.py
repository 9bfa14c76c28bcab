"""Chat templates, rendered as transformers does. One comes with the model, so it runs in a sandbox, on a budget."""

import re
import warnings
from datetime import datetime
from typing import Any

from wootz.backends import shelter
from wootz.llm.text import sandbox
from wootz.llm.text.messages import Message, Variables, require_unicode

MAX_SECONDS = 5.0  # of the processor's time. Published templates take milliseconds.
MAX_MEMORY = 2**26  # bytes, beyond room for copies of the messages


def render(template: str, messages: list[Message], variables: Variables) -> str:
    """Gives the text of a conversation, up to where the assistant's answer starts."""
    if not template:
        raise ValueError("the model has no chat template: give it plain text (on the command line, --raw)")
    if any(isinstance(message.get("content"), list) for message in messages):
        messages = _with_parts_joined(template, messages, variables)
    return _run(template, messages, variables)


def _with_parts_joined(template: str, messages: list[Message], variables: Variables) -> list[Message]:
    """Joins a message's parts into a string, unless the template reads them itself.

    One that expects a string would fail on a list, print it or drop it. A trial with marks for texts tells.
    """

    def mark(turn: int, part: int) -> str:
        return f"(part\\{turn}.{part})"  # a printed list would show the backslash twice

    def marked(turn: int, message: Message) -> Message:
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [part | {"text": mark(turn, index)} for index, part in enumerate(parts)]}

    try:
        trial = _run(template, [marked(turn, message) for turn, message in enumerate(messages)], variables)
    except ValueError:
        trial = ""
    shown = set(re.findall(r"\(part\\\d+\.\d+\)", trial))

    def readable(turn: int, message: Message) -> Message:
        if not isinstance(parts := message.get("content"), list):
            return message
        if parts and all(mark(turn, index) in shown for index in range(len(parts))):
            return message
        return message | {"content": "".join(part["text"] for part in parts)}

    return [readable(turn, message) for turn, message in enumerate(messages)]


def _run(template: str, messages: list[Message], variables: Variables) -> str:
    """A template that fails on a tool call without content gets an empty string there."""
    try:
        return _run_once(template, messages, variables)
    except ValueError:
        if all("content" in message for message in messages):
            raise
    return _run_once(template, [{"content": ""} | message for message in messages], variables)


def _run_once(template: str, messages: list[Message], variables: Variables) -> str:
    variables = {"tools": None, "documents": None, "add_generation_prompt": True, **variables, "messages": messages}
    arguments = {"template": template, "variables": variables, "now": datetime.now().isoformat()}
    try:
        return require_unicode(_rendered(arguments))
    except ValueError as error:
        raise ValueError(f"the model's chat template failed: {error}") from None


def _rendered(arguments: dict[str, Any]) -> str:
    try:
        return sandbox.run("render", arguments, seconds=MAX_SECONDS, memory=MAX_MEMORY)
    except sandbox.CannotStartError as error:
        message = f"the chat template runs without limits on time and memory, as no process can start for it: {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    try:
        return shelter.import_module("wootz.llm.text.sandbox_process").render(**arguments)
    except Exception as error:  # a template can fail in any way
        raise ValueError(str(error) or type(error).__name__) from None
