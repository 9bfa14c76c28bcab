"""GPTQ and AWQ checkpoints, in which several stored tensors make one matrix."""

import functools
from pathlib import Path

import wootz as wz
from wootz.core.errors import prefixed
from wootz.llm.errors import naming
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor


def method_of(settings: Settings) -> str | None:
    """Give the type of the checkpoint's quantized matrices: "GPTQ", "AWQ" or None."""
    if "quantization_config" not in settings.values:
        return None
    stated = settings.get("quantization_config", dict)
    with prefixed("quantization_config"):
        own = Settings({key: value.lower() if isinstance(value, str) else value for key, value in stated.items()})
        own.allow("quant_method", "gptq", "awq")
        method = own.get("quant_method", str)
        for key in ("bits", "w_bit"):
            own.allow(key, 4)
        # Other formats order their codes, or count their zero points, in other ways.
        for key in ("checkpoint_format", "format"):
            own.allow(key, "gptq" if method == "gptq" else "gemm")
        if method == "awq":
            own.allow("version", "gemm")
            own.allow("zero_point", True)
        own.allow("is_marlin_format", False)
        own.allow("adapter")
        own.allow("rotation")
    return method.upper()


def join(stored: dict[str, Tensor], method: str, file: Path) -> dict[str, Tensor]:
    """Put a Tensor `X.weight`, which reads as a Weight, in the place of each `X.qweight` and its companions."""
    joined = dict(stored)
    for stem in (name.removesuffix("qweight") for name in stored if name.endswith(".qweight")):
        names = ["qweight", "scales", "qzeros"]
        if method == "GPTQ" and stem + "g_idx" in stored:
            names.append("g_idx")
        if absent := [stem + name for name in names if stem + name not in stored]:
            raise ValueError(f"has no tensor {absent[0]}")
        parts = [joined.pop(stem + name) for name in names]
        if len(parts[0].shape) != 2:
            raise ValueError(f"tensor {stem}qweight needs two axes, got shape {parts[0].shape}")
        down, across = parts[0].shape
        shape = (across, 8 * down) if method == "GPTQ" else (8 * across, down)
        joined[stem + "weight"] = Tensor(stem + "weight", method, shape, functools.partial(_read, file, method, parts))
    return joined


def _read(file: Path, method: str, parts: list[Tensor]) -> wz.Weight:
    arrays = [part.read() for part in parts]
    with naming(file), prefixed(parts[0].name):
        return (wz.Weight.from_gptq if method == "GPTQ" else wz.Weight.from_awq)(*arrays)
