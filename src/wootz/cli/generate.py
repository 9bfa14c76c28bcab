"""`wootz generate`: stream a model's answer to one prompt."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Context, Option

import wootz as wz
from wootz.cli import options
from wootz.cli.piped import is_partly_read, piped_text
from wootz.cli.terminal import compile_progress, notice_cut_off, printable, write_anything

if TYPE_CHECKING:
    from wootz.llm import Stream

# How many seconds stdin may stay silent: beside a prompt, and when it is the only source of one.
PATIENCE, PATIENCE_WITHOUT_PROMPT = 5.0, 30.0


def generate(
    context: Context,
    prompt: Annotated[str | None, Argument(help="A message to the model. Piped input follows it.")] = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    system: options.System = None,
    draft: options.Draft = None,
    quantize: options.Quantize = None,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    max_context: options.MaxContext = None,
    max_tokens: options.MaxTokens = 256,
    stop: options.Stop = None,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.Seed = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is: no chat template.")] = False,
    stdin: Annotated[
        bool | None, Option("--stdin/--no-stdin", help="Wait for stdin however long it takes, or leave it unread.")
    ] = None,
    no_think: options.NoThink = False,
) -> None:
    """Stream a model's answer, then report its speed."""
    if raw and (system is not None or no_think):
        flag = "'--no-think'" if no_think else "'--system'"
        raise BadParameter("needs the chat template, which --raw leaves out", context, param_hint=flag)
    if (text := _with_piped_text(prompt, stdin)) is None:
        raise BadParameter("needs to be given, as an argument or on stdin", context, param_hint="'PROMPT'")
    opening = [{"role": "system", "content": system}] if system else []
    request = text if raw else [*opening, {"role": "user", "content": text}]
    with compile_progress():
        loaded = wz.llm.load(model, device=device, quantize=quantize, max_context=max_context, draft=draft)
        stream = loaded.stream(
            request,
            max_tokens=max_tokens,
            stop=stop,
            chat_template_kwargs=options.WITHOUT_THINKING if no_think else None,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        stream.prepare()
    write_anything()
    try:
        for piece in stream:
            print(printable(piece), end="", flush=True)
    finally:
        print(flush=True)
    if stream.finish_reason == "length":
        notice_cut_off(max_tokens, stream.new_tokens, loaded.max_context)
    print(_statistics(stream), file=sys.stderr)


def _with_piped_text(prompt: str | None, stdin: bool | None) -> str | None:
    if stdin is False or (stdin is None and prompt is not None and is_partly_read()):
        return prompt
    patience = PATIENCE_WITHOUT_PROMPT if prompt is None else PATIENCE
    if not (piped := piped_text(None if stdin else patience)):
        return prompt
    return f"{prompt}\n\n{piped}" if prompt else piped


def _statistics(stream: "Stream") -> str:
    def speed(phase: str, tokens: int, seconds: float) -> str:
        return f"{phase}: {tokens} tokens, {tokens / seconds:.1f} tokens/s" if seconds else f"{phase}: none"

    prefill = speed("prefill", stream.prompt_tokens, stream.prefill_seconds)
    return f"{prefill}; {speed('decode', stream.new_tokens - 1, stream.decode_seconds)}"
