"""`wootz chat`: a conversation with a model."""

import contextlib
import io
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

import wootz as wz
from wootz.cli.options import DEFAULT_MODEL, Device, MaxContext, MaxTokens, ModelName, Quantize, Seed, Temperature
from wootz.cli.terminal import compile_progress, printable, write_anything

if TYPE_CHECKING:
    from wootz.llm import Model


def chat(
    model: ModelName = DEFAULT_MODEL,
    system: Annotated[str | None, Option(help="A system message to start with.")] = None,
    quantize: Quantize = None,
    device: Device = "cpu",
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    max_context: MaxContext = None,
) -> None:
    """Talk with a model, a line a turn. Ctrl-C stops an answer, and Ctrl-D ends the conversation."""
    from wootz.llm.conversation import Conversation

    opening = [{"role": "system", "content": system}] if system else []
    with compile_progress():
        loaded = wz.llm.load(model, device=device, quantize=quantize, max_context=max_context)
        conversation = Conversation(loaded)
        loaded.encode([*opening, {"role": "user", "content": ""}])  # a model without a template fails now
        loaded.stream("warm up", max_tokens=2).prepare()
    write_anything()
    if isinstance(sys.stdin, io.TextIOWrapper):  # a stray byte is no reason to lose the conversation
        sys.stdin.reconfigure(errors="replace")
    turns: list[dict[str, str]] = []
    while (line := _next_line()) is not None:
        if not line.strip():
            continue
        try:
            fitting = _fitting(loaded, opening, [*turns, {"role": "user", "content": line}])
        except KeyboardInterrupt:
            continue
        if not fitting:
            print(f"wootz: that does not fit the context of {loaded.max_context} tokens", file=sys.stderr)
            continue
        pieces: list[str] = []
        with contextlib.suppress(KeyboardInterrupt):
            for piece in conversation.answer([*opening, *fitting], max_tokens, temperature=temperature, seed=seed):
                pieces.append(piece)
                print(printable(piece), end="", flush=True)
        print(flush=True)
        turns = [*fitting, {"role": "assistant", "content": "".join(pieces)}]


def _next_line() -> str | None:
    """None at the end of the input."""
    if sys.stdin is None:  # it was closed
        return None
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and history
    try:
        return input("> " if is_terminal else "")
    except (EOFError, KeyboardInterrupt) as ending:
        print(end="\n" * is_terminal)
        return None if isinstance(ending, EOFError) else ""


def _fitting(model: "Model", opening: list[dict[str, str]], turns: list[dict[str, str]]) -> list[dict[str, str]]:
    """Without as many of the oldest exchanges as leaves an eighth of the context for the answer."""
    for first in range(0, len(turns), 2):
        if len(model.encode([*opening, *turns[first:]])) <= model.max_context - max(1, model.max_context // 8):
            if first:
                print("wootz: the context is full, so the oldest turns are forgotten", file=sys.stderr)
            return turns[first:]
    return []
