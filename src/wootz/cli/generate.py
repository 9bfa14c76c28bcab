"""`wootz generate`: stream a model's answer to one prompt."""

import io
import math
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

import wootz as wz
from wootz.cli.terminal import compile_progress, printable, usable_device

if TYPE_CHECKING:
    from wootz.llm import Stream

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"needs to be finite, got {value}")
    return value


def generate(
    prompt: Annotated[str, Argument(help="A message to the model.")],
    model: Annotated[
        str, Option(help="A folder, a .gguf file, or on the hub owner/repo or owner/repo/file.gguf.")
    ] = DEFAULT_MODEL,
    quantize: Annotated[
        Literal["q8_0", "q4_0", "int4"] | None,
        Option(case_sensitive=False, help="Quantize the weights as they load."),
    ] = None,
    device: Annotated[
        str, Option(callback=usable_device, help="Where the model runs: cpu, cuda, cuda:1 or webgpu.")
    ] = "cpu",
    max_tokens: Annotated[int, Option(min=0, help="The most tokens to generate.")] = 256,
    temperature: Annotated[
        float, Option(min=0, callback=_finite, help="0 takes the likeliest token; above 0, tokens are drawn.")
    ] = 0.0,
    seed: Annotated[int | None, Option(min=-(2**63), max=2**63 - 1, help="Makes the draws repeatable.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is: no chat template.")] = False,
) -> None:
    """Stream a model's answer, then report its speed."""
    with compile_progress():
        loaded = wz.llm.load(model, device=device, quantize=quantize)
        request = prompt if raw else [{"role": "user", "content": prompt}]
        stream = loaded.stream(request, max_tokens=max_tokens, temperature=temperature, seed=seed)
        stream.prepare()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes characters that not every locale has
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
