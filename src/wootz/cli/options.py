"""The options that several commands take."""

import math
from typing import Annotated, Literal

from typer import BadParameter, Option

import wootz as wz

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise BadParameter(f"needs to be finite, got {value}")
    return value


def _usable(device: str) -> str:
    try:
        wz.zeros(0, "float32", device)
    except wz.UnsupportedError as error:
        raise BadParameter(str(error).removeprefix("zeros: ")) from None
    return device


ModelName = Annotated[str, Option(help="A folder, a .gguf file, or on the hub owner/repo or owner/repo/file.gguf.")]
Quantize = Annotated[
    Literal["q8_0", "q4_0", "int4"] | None, Option(case_sensitive=False, help="Quantize the weights as they load.")
]
Device = Annotated[str, Option(callback=_usable, help="Where it runs: cpu, cuda, cuda:1 or webgpu.")]
MaxContext = Annotated[int | None, Option(min=2, help="A shorter context than the model's.")]
MaxTokens = Annotated[int, Option(min=0, help="The most tokens in an answer.")]
Temperature = Annotated[
    float, Option(min=0, callback=_finite, help="0 takes the likeliest token; above 0, tokens are drawn.")
]
Seed = Annotated[int | None, Option(min=-(2**63), max=2**63 - 1, help="Makes the draws repeatable.")]
