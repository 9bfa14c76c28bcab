"""A quantized checkpoint stores each matrix as several tensors. Its config names the method that joins them."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from wootz.core.errors import prefixed
from wootz.llm.formats import four_bit, mxfp4, scaled
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor


class Method(Protocol):
    @property
    def types(self) -> tuple[str, ...]:
        """Its tensors may have these types, besides the floats."""

    def join(self, stored: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
        """Put one Tensor in the place of each matrix's tensors. It reads as a Quantized or as GGUF's blocks."""


_METHODS: dict[str, Callable[[Settings], Method]] = {
    "gptq": four_bit.gptq,
    "awq": four_bit.awq,
    "mxfp4": mxfp4.Mxfp4,
    "fp8": scaled.fp8,
    "fbgemm_fp8": scaled.fp8,
    "compressed-tensors": scaled.compressed_tensors,
}


def method_of(settings: Settings) -> Method | None:
    if "quantization_config" not in settings:
        return None
    stated = settings.get("quantization_config", dict)
    with prefixed("quantization_config"):
        own = Settings({key: value.lower() if isinstance(value, str) else value for key, value in stated.items()})
        own.allow("quant_method", *_METHODS)
        return _METHODS[own.get("quant_method", str)](own)
