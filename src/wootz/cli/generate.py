"""`wootz generate`: stream a model's answer to one prompt."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import wootz as wz
from wootz.cli.options import DEFAULT_MODEL, Device, MaxContext, MaxTokens, ModelName, Quantize, Seed, Temperature
from wootz.cli.terminal import compile_progress, printable, write_anything

if TYPE_CHECKING:
    from wootz.llm import Stream


def generate(
    prompt: Annotated[str, Argument(help="A message to the model.")],
    model: ModelName = DEFAULT_MODEL,
    quantize: Quantize = None,
    device: Device = "cpu",
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    max_context: MaxContext = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is: no chat template.")] = False,
) -> None:
    """Stream a model's answer, then report its speed."""
    with compile_progress():
        loaded = wz.llm.load(model, device=device, quantize=quantize, max_context=max_context)
        request = prompt if raw else [{"role": "user", "content": prompt}]
        stream = loaded.stream(request, max_tokens=max_tokens, temperature=temperature, seed=seed)
        stream.prepare()
    write_anything()
    try:
        for piece in stream:
            print(printable(piece), end="", flush=True)
    finally:
        print(flush=True)
    print(_statistics(stream), file=sys.stderr)


def _statistics(stream: "Stream") -> str:
    def speed(phase: str, tokens: int, seconds: float) -> str:
        return f"{phase}: {tokens} tokens, {tokens / seconds:.1f} tokens/s" if seconds else f"{phase}: none"

    prefill = speed("prefill", stream.prompt_tokens, stream.prefill_seconds)
    return f"{prefill}; {speed('decode', stream.new_tokens - 1, stream.decode_seconds)}"
