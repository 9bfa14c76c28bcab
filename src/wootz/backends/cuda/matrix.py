"""The layout of a Weight on a GPU, and the twins of the readers in matrices.cuh. Both kinds go row by row."""

from typing import Any, NamedTuple

import numpy as np

from wootz.backends.cuda.arguments import Row, has_vectors, row, tag
from wootz.backends.cuda.program import divide_up, round_up
from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, float16, float32
from wootz.core.quantized import BLOCK, Quantized, Scheme
from wootz.core.spec import Shape, Spec

MAX_COLUMNS = 2**21  # up to here, multiplying by `span_inverse` divides exactly
BYTE = np.dtype(np.uint8)


class DenseRows(NamedTuple):
    """Rows in the matrix's own type, padded with zeros to whole vectors."""

    shape: tuple[int, int]
    dtype: DType

    @property
    def format(self) -> str:
        return self.dtype.name

    @property
    def padded(self) -> tuple[int, int]:
        return self.shape[0], round_up(self.shape[1], 8)

    def unpack(self, data: HostArray) -> HostArray:
        return data.view(self.dtype).reshape(self.padded)[:, : self.shape[1]]


class Plane(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    offset: int


class CodedRows(NamedTuple):
    """One plane after another: the arrays of a `Quantized`, of which only the codes are rearranged.

    A block's codes are in the order of a tensor core's fragments, as eight quads. Quad 2q + h is what lane q holds
    of half h: its columns 2q, 2q + 1, 2q + 8 and 2q + 9. 8-bit codes stay bytes. Of narrower ones, `codes` has the
    low nibbles, with a lane's two quads in one word. `high_bits` has a word a block for each further bit, and quad
    after quad fills its bytes from the lowest bit up.
    """

    shape: tuple[int, int]
    scheme: Scheme
    stored: int  # columns, with padding
    planes: tuple[Plane, ...]

    @property
    def format(self) -> str:
        return self.scheme.format

    @property
    def dtype(self) -> DType:
        return float32

    def unpack(self, data: HostArray) -> Quantized:
        arrays = {name: np.ndarray(shape, dtype, data, offset) for name, shape, dtype, offset in self.planes}
        if self.scheme.bits < 8:
            arrays["codes"] = _spread(arrays["codes"], 4)
        if "high_bits" in arrays:
            arrays["codes"] |= _spread(arrays.pop("high_bits"), self.scheme.bits - 4) << 4
        arrays["codes"] = _permuted(arrays["codes"])
        return Quantized(self.scheme, self.shape[1], **arrays)


def pack_coded(matrix: Quantized) -> tuple[CodedRows, HostArray]:
    arrays, bits = matrix.arrays(), matrix.scheme.bits
    arrays["scales"] = matrix.scales if matrix.scales.dtype == float16 else matrix.scales.astype(float32)
    codes = _permuted(matrix.codes)
    arrays["codes"] = codes if bits == 8 else _squeeze(codes & 15, 4)
    if 4 < bits < 8:
        arrays["high_bits"] = _squeeze(codes >> 4, bits - 4)
    planes, size = [], 0
    for name, array in arrays.items():
        planes.append(Plane(name, array.shape, array.dtype, size))
        size += round_up(array.nbytes, 16)
    data = np.zeros(size, BYTE)
    for name, shape, dtype, offset in planes:
        np.ndarray(shape, dtype, data, offset)[...] = arrays[name]
    return CodedRows(matrix.shape, matrix.scheme, matrix.codes.shape[1], tuple(planes)), data


def _permuted(codes: HostArray) -> HostArray:
    """Into the order of fragments, or back: that transposes a block as 4 × 4 pairs of codes."""
    pairs = np.ascontiguousarray(codes).view(np.uint16).reshape(-1, 4, 4)
    return pairs.swapaxes(1, 2).copy().view(BYTE).reshape(codes.shape)


def _squeeze(codes: HostArray, bits: int) -> HostArray:
    """Lay as many successive quads over each other as fill their bytes."""
    share = 8 // bits
    quads = np.ascontiguousarray(codes).view("<u4").reshape(len(codes), codes.shape[1] // 4 // share, share)
    words = quads[..., 0].copy()
    for n in range(1, share):
        words |= quads[..., n] << n * bits
    return words.view(BYTE)


def _spread(squeezed: HostArray, bits: int) -> HostArray:
    words, mask = squeezed.view("<u4"), (2**bits - 1) * 0x01010101
    quads = np.stack([words >> shift & mask for shift in range(0, 8, bits)], axis=-1)
    return quads.reshape(len(words), words.shape[1] * 8 // bits).view(BYTE)


class Dense(NamedTuple):
    first: Row
    pitch: int
    columns: int


class Coded(NamedTuple):
    codes: Spec | None
    high_bits: Spec | None
    scales: Spec | None
    wide_scales: Spec | None
    factors: Spec | None
    zeros: Spec | None
    mins: Spec | None
    min_factors: Spec | None
    columns: int
    spans: int
    span_inverse: int
    zero: int


class Reader(NamedTuple):
    type: str  # in C++
    argument: Dense | Coded
    chunk: int  # columns
    bits: int  # of an element, apart from its high bits
    order: Spec | None = None


def as_array(weight: Spec) -> Spec:
    """A dense Weight as the plain array that it holds, padding included."""
    layout = weight.layout
    return Spec.dense(layout.padded, layout.dtype, weight.slot) if isinstance(layout, DenseRows) else weight


def dense(matrix: Spec) -> Dense:
    return Dense(row(matrix), matrix.strides[0], matrix.shape[1])


def reader(weight: Spec) -> Reader:
    layout = weight.layout
    if not isinstance(layout, CodedRows):
        array = as_array(weight)
        return Reader(f"Dense<{tag(array, has_vectors(8, array))}>", dense(array), 8, 8 * array.dtype.itemsize)
    planes = {name: Spec.dense(shape, dtype, weight.slot, offset) for name, shape, dtype, offset in layout.planes}
    order, scheme, spans = planes.pop("order", None), layout.scheme, planes["scales"].shape[1]
    if planes["scales"].dtype != float16:
        planes["wide_scales"] = planes.pop("scales")
    extras = (
        "SCALES" if planes.keys() <= {"codes", "high_bits", "scales"} else "MINS" if "mins" in planes else "NO_MINS"
    )
    inverse = divide_up(2**32, scheme.span // BLOCK)
    fields: dict[str, Any] = dict.fromkeys(Coded._fields) | planes
    fields |= {"columns": layout.stored, "spans": spans, "span_inverse": inverse, "zero": scheme.zero}
    return Reader(f"Coded<{scheme.bits}, {extras}>", Coded(**fields), BLOCK, 8 if scheme.bits == 8 else 4, order)
