"""On WebGPU a quantized Weight is stored row by row, in planes. matrices.wgsl reads them."""

from typing import NamedTuple

import numpy as np

from wootz.backends.gpu.layouts import BYTE
from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, float16, float32
from wootz.core.quantized import Quantized, Scheme
from wootz.core.sizes import round_up
from wootz.core.spec import Shape


class Plane(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    offset: int


class CodedRows(NamedTuple):
    """The arrays of a `Quantized` lie one after another, as planes of their own types, each row by row.

    A block's codes are eight quads of four. Quad 2q + h has the columns 2q, 2q + 1, 2q + 8 and 2q + 9 of half h. A
    word has a byte for each of the four, and successive quads fill those bytes from the lowest bit up:

        bits   a block's words in `codes`          and in `high_bits`
        8      0 | 1 | 2 | 3 | 4 | 5 | 6 | 7
        6      0 1 | 2 3 | 4 5 | 6 7               0 1 2 3 | 4 5 6 7
        5      0 1 | 2 3 | 4 5 | 6 7               0 1 2 3 4 5 6 7
        4      0 1 | 2 3 | 4 5 | 6 7
        3      0 1 2 3 | 4 5 6 7                   0 1 2 3 4 5 6 7
        2      0 1 2 3 | 4 5 6 7

    If the scheme's factors have 4 bits, `min_factors` is no plane, but the high nibbles of `factors`.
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
        low = _low_bits(self.scheme.bits)
        arrays["codes"] = _spread(arrays["codes"], low)
        if "high_bits" in arrays:
            arrays["codes"] |= _spread(arrays.pop("high_bits"), self.scheme.bits - low) << low
        if self.scheme.factor_bits == 4:
            arrays["factors"], arrays["min_factors"] = arrays["factors"] & 15, arrays["factors"] >> 4 & 15
        arrays["codes"] = _permuted(arrays["codes"])
        return Quantized(self.scheme, self.shape[1], **arrays)


def _low_bits(bits: int) -> int:
    """Returns the largest power of two within the bits of a code. Its other bits are stored apart."""
    return 1 << bits.bit_length() - 1


def pack_coded(matrix: Quantized) -> tuple[CodedRows, HostArray]:
    arrays, bits, low = matrix.arrays(), matrix.scheme.bits, _low_bits(matrix.scheme.bits)
    if matrix.is_basic and matrix.scales.dtype != float16:
        arrays["scales"] = matrix.scales.astype(float32)
    codes = _permuted(matrix.codes)
    arrays["codes"] = _squeeze(codes & 2**low - 1, low)
    if bits > low:
        arrays["high_bits"] = _squeeze(codes >> low, bits - low)
    if matrix.scheme.factor_bits == 4:
        arrays["factors"] = arrays["factors"] | arrays.pop("min_factors") << 4
    planes, size = [], 0
    for name, array in arrays.items():
        planes.append(Plane(name, array.shape, array.dtype, size))
        size += round_up(array.nbytes, 16)
    data = np.zeros(size, BYTE)
    for name, shape, dtype, offset in planes:
        np.ndarray(shape, dtype, data, offset)[...] = arrays[name]
    return CodedRows(matrix.shape, matrix.scheme, matrix.codes.shape[1], tuple(planes)), data


def _permuted(codes: HostArray) -> HostArray:
    """Puts codes into the order of their quads, or back, by transposing each block as 4 × 4 pairs of codes."""
    pairs = np.ascontiguousarray(codes).view(np.uint16).reshape(-1, 4, 4)
    return pairs.swapaxes(1, 2).copy().view(BYTE).reshape(codes.shape)


def _squeeze(codes: HostArray, bits: int) -> HostArray:
    """Lays as many successive quads over each other as fill their bytes."""
    share = 8 // bits
    quads = np.ascontiguousarray(codes).view("<u4").reshape(len(codes), codes.shape[1] // 4 // share, share)
    words = quads[..., 0].copy()
    for n in range(1, share):
        words |= quads[..., n] << n * bits
    return words.view(BYTE)


def _spread(squeezed: HostArray, bits: int) -> HostArray:
    """Undoes `_squeeze`."""
    words, mask = squeezed.view("<u4"), (2**bits - 1) * 0x01010101
    quads = np.stack([words >> shift & mask for shift in range(0, 8, bits)], axis=-1)
    return quads.reshape(len(words), words.shape[1] * 8 // bits).view(BYTE)
