"""Chat templates, rendered as transformers does. One comes with the model, so it runs in a sandbox."""

import functools
import json
import time
from collections.abc import Mapping
from typing import Any, NoReturn


def render(template: str, messages: Any, special: Mapping[str, str]) -> str:
    """The text of a conversation, up to where the assistant's answer starts."""
    if not isinstance(messages, list | tuple) or not all(isinstance(entry, Mapping) for entry in messages):
        raise TypeError(f"prompt needs to be a string or a list of messages, got {messages!r:.60}")
    if not messages:
        raise ValueError("prompt needs at least one message, got an empty list")
    for message in messages:
        if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
            raise ValueError(f"a message needs a string as 'role' and as 'content', got {message!r:.60}")
    if not template:
        raise ValueError("the model has no chat template: give it plain text (on the command line, --raw)")
    try:
        variables = {"tools": None, "documents": None, "add_generation_prompt": True, **special}
        return _compile(template).render(messages=[dict(message) for message in messages], **variables)
    except Exception as error:  # a template is a program, which can fail in any way
        raise ValueError(f"the model's chat template failed: {error}") from None


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json  # Jinja's own escapes HTML
    sandbox.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    return sandbox.from_string(template)


def _to_json(value: Any, indent: int | None = None, separators: Any = None, sort_keys: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
