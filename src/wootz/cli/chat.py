"""`wootz chat`: a conversation with a model."""

import contextlib
import io
import sys

import wootz as wz
from wootz.cli import options
from wootz.cli.terminal import compile_progress, notice, notice_cut_off, printable, write_anything


def chat(
    model: options.ModelName = options.DEFAULT_MODEL,
    system: options.System = None,
    draft: options.Draft = None,
    quantize: options.Quantize = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    max_context: options.MaxContext = None,
    max_tokens: options.MaxTokens = 512,
    stop: options.Stop = None,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.Seed = None,
    no_think: options.NoThink = False,
) -> None:
    """Talk with a model, a line a turn. Ctrl-C stops an answer, and Ctrl-D ends the conversation."""
    from wootz.llm.conversation import Conversation, turns_that_fit

    opening = [{"role": "system", "content": system}] if system else []
    variables = options.WITHOUT_THINKING if no_think else None
    with compile_progress():
        loaded = wz.llm.load(model, device=device, quantize=quantize, max_context=max_context, draft=draft)
        conversation = Conversation(loaded, variables)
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
            fitting = turns_that_fit(loaded, opening, [*turns, {"role": "user", "content": line}], variables)
        except KeyboardInterrupt:
            continue
        except ValueError as error:  # nor is a line that the model cannot take
            notice(str(error))
            continue
        if len(fitting) <= len(turns):
            notice("the context is full, so the oldest turns are forgotten")
        answer = conversation.answer(
            [*opening, *fitting],
            max_tokens,
            stop=stop,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        pieces: list[str] = []
        with contextlib.suppress(KeyboardInterrupt):
            for piece in answer:
                pieces.append(piece)
                print(printable(piece), end="", flush=True)
        print(flush=True)
        if conversation.finish_reason == "length":
            notice_cut_off(max_tokens, conversation.new_tokens, loaded.max_context)
        turns = [*fitting, {"role": "assistant", "content": "".join(pieces)}]


def _next_line() -> str | None:
    """Gives None at the end of the input."""
    if sys.stdin is None:  # it was closed
        return None
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and history
    try:
        return input("> " if is_terminal else "")
    except (EOFError, KeyboardInterrupt) as ending:
        print(end="\n" if is_terminal else "")
        return None if isinstance(ending, EOFError) else ""
