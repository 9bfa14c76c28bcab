"""The options that several commands take."""

import math
from typing import Annotated, Literal

from typer import BadParameter, Option

import wootz as wz

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITHOUT_THINKING = {"enable_thinking": False}  # what --no-think tells the chat template


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise BadParameter(f"needs to be finite, got {value}")
    return value


def _positive(value: float) -> float:
    if not _finite(value) > 0:
        raise BadParameter(f"needs to be above 0, got {value}")
    return value


def _not_empty(stops: list[str] | None) -> list[str] | None:
    if stops and "" in stops:
        raise BadParameter("needs at least one character, got an empty string")
    return stops


def _use_threads(threads: int | None) -> int | None:
    if threads is not None:
        try:
            wz.set_num_threads(threads)
        except ValueError as error:
            raise BadParameter(str(error).removeprefix("set_num_threads: n ")) from None
    return threads


def _usable(device: str) -> str:
    try:
        wz.zeros(0, "float32", device)
    except wz.UnsupportedError as error:
        raise BadParameter(str(error).removeprefix("zeros: ")) from None
    return device


ModelName = Annotated[
    str, Option("--model", "-m", help="A folder, a .gguf file, or on the hub owner/repo, with /file.gguf or :Q4_K_M.")
]
Draft = Annotated[str | None, Option(help="A small model with the same vocabulary, which guesses ahead for speed.")]
Quantize = Annotated[
    Literal["q8_0", "q4_0", "int4"] | None, Option(case_sensitive=False, help="Quantize the weights as they load.")
]
Device = Annotated[str, Option(callback=_usable, help="Where it runs: cpu, cuda, cuda:1 or webgpu.")]
MaxContext = Annotated[int | None, Option(min=2, help="A shorter context than the model's, or with YaRN a longer one.")]
MaxTokens = Annotated[int, Option(min=0, help="The most tokens in an answer.")]
Temperature = Annotated[
    float, Option(min=0, callback=_finite, help="0 takes the likeliest token; above 0, tokens are drawn.")
]
Seed = Annotated[int | None, Option(min=-(2**63), max=2**63 - 1, help="Makes the draws repeatable.")]
TopK = Annotated[int, Option(min=0, max=2**31 - 1, help="Draw among this many of the likeliest tokens; 0 is all.")]
TopP = Annotated[
    float, Option(min=0, max=1, callback=_finite, help="Draw among the fewest tokens that reach this probability.")
]
MinP = Annotated[
    float, Option(min=0, max=1, callback=_finite, help="Draw among tokens with this share of the best's probability.")
]
RepetitionPenalty = Annotated[float, Option(callback=_positive, help="Above 1, tokens that have come are less likely.")]
Stop = Annotated[list[str] | None, Option(callback=_not_empty, help="End an answer before this text. May be repeated.")]
System = Annotated[str | None, Option(help="A system message to start with.")]
NoThink = Annotated[bool, Option("--no-think", help="Ask a reasoning model to answer at once.")]
Threads = Annotated[int | None, Option(callback=_use_threads, help="How many threads the CPU uses.")]
