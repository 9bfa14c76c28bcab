"""These quantizers round each weight to the nearest code. The CPU's `Rounder` gives the same bits."""

from collections.abc import Callable

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import float16, float32
from wootz.core.quantized import Quantized, Scheme, whole_blocks
from wootz.core.sizes import ceil_div
from wootz.core.stored import Quantizer
from wootz.ops.formats import ggml

_CHUNK = 1 << 17  # values at a time, so that the float32 intermediates stay in the cache


def _reciprocal(scale: HostArray) -> HostArray:
    """Returns `1 / scale`, or 0 for a scale too small to invert, which is 0 in float16 too."""
    inverse = 1 / scale
    return np.where(np.isinf(inverse), 0, inverse)


def _q8_0(spans: HostArray) -> tuple[HostArray, HostArray]:
    scale = np.abs(spans).max(-1, keepdims=True) / 127
    steps = spans * _reciprocal(scale)
    # Halves round away from zero. Adding the float just below 1/2 does that without a second rounding.
    return np.trunc(steps + np.copysign(np.nextafter(np.float32(0.5), 0), steps)) + 128, scale


def _q4_0(spans: HostArray) -> tuple[HostArray, HostArray]:
    scale = np.take_along_axis(spans, np.abs(spans).argmax(-1, keepdims=True), -1) / -8
    return np.minimum(spans * _reciprocal(scale) + 8.5, 15), scale


def _int4(spans: HostArray) -> tuple[HostArray, HostArray]:
    fitting = np.maximum(spans.max(-1, keepdims=True) / 7, spans.min(-1, keepdims=True) / -8)
    scale = fitting.astype(float16).astype(float32)
    return np.clip(np.rint(spans * _reciprocal(scale)), -8, 7) + 8, scale


# Each takes float32 [rows, spans, span], and gives codes to truncate and scales.
FORMATS: dict[str, tuple[Scheme, Callable[[HostArray], tuple[HostArray, HostArray]]]] = {
    "q8_0": (ggml.TYPES["Q8_0"].scheme, _q8_0),
    "q4_0": (ggml.TYPES["Q4_0"].scheme, _q4_0),
    "int4": (Scheme("int4", 4, 8, span=128), _int4),
}


def quantizer(format: str) -> Quantizer:
    return lambda matrix: _quantize(matrix, format)


def _quantize(matrix: HostArray, format: str) -> Quantized:
    """A short last span is quantized as if zeros filled it."""
    scheme, encode = FORMATS[format]
    rows, columns = matrix.shape
    spans = ceil_div(columns, scheme.span)
    codes, scales = np.empty((rows, spans, scheme.span), np.uint8), np.empty((rows, spans, 1), float16)
    step = max(1, _CHUNK // max(1, columns))
    padded = np.zeros((min(step, rows), spans * scheme.span), float32)
    for first in range(0, rows, step):
        these = np.s_[first : first + step]
        chunk = padded[: len(matrix[these])]
        with np.errstate(all="ignore"):
            chunk[:, :columns] = matrix[these]
            codes[these], scales[these] = encode(chunk.reshape(len(chunk), spans, scheme.span))
        if not np.isfinite(scales[these]).all():
            row, column = np.unravel_index(np.abs(chunk).argmax(), chunk.shape)  # the first NaN, if any
            value = matrix[first + row, column]
            needs = f"values within the range of {format}" if np.isfinite(value) else "finite values"
            raise ValueError(f"weight needs {needs}, got {value} at [{first + row}, {column}]")
    stored = codes.reshape(rows, spans * scheme.span)[:, : whole_blocks(columns)]
    return Quantized(scheme, columns, stored, scales[..., 0])
