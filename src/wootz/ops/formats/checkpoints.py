"""This module reads the matrices of quantized checkpoints.

GPTQ and AWQ store one transposed, with eight 4-bit codes to an int32. FP8 and compressed-tensors store it row by row,
with a scale for each block of so many rows and columns.
"""

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES, STORAGE, float32, int32, one_of
from wootz.core.quantized import BLOCK, Quantized, Scheme, whole_blocks
from wootz.core.sizes import ceil_div
from wootz.ops import require

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight columns


def read_gptq(
    qweight: HostArray, scales: HostArray, qzeros: HostArray | None, g_idx: HostArray | None, zeros_less: int = 1
) -> Quantized:
    """The first version of the format stores each zero point less one, and the second as it is."""
    _check_words("qweight", qweight, "K / 8, N")
    codes = _nibbles(qweight.T)
    _check_groups(codes, scales, qzeros)
    zeros = None if qzeros is None else _nibbles(qzeros) + zeros_less
    columns, groups = codes.shape[1], len(scales)
    if g_idx is None:
        g_idx = np.arange(columns) // _gptq_group_size(columns, groups)
    _check_g_idx(g_idx, columns, groups, "qweight")
    return _grouped(Scheme("gptq", 4, 8), codes, scales, zeros, g_idx)


def read_awq(qweight: HostArray, scales: HostArray, qzeros: HostArray) -> Quantized:
    _check_words("qweight", qweight, "K, N / 8")
    codes = _nibbles(qweight, _AWQ_NIBBLES).T
    _check_groups(codes, scales, qzeros)
    columns, groups = codes.shape[1], len(scales)
    if columns % groups:
        raise ValueError(f"scales needs a number of rows that divides K = {columns}, got {groups}")
    g_idx = np.arange(columns) // (columns // groups)
    return _grouped(Scheme("awq", 4, 8), codes, scales, _nibbles(qzeros, _AWQ_NIBBLES), g_idx)


def read_fp8(values: HostArray, scales: HostArray, block: tuple[int, int]) -> Quantized:
    codes = values.view(np.uint8)
    if (is_nan := codes & 0x7F == 0x7F).any():
        raise ValueError(f"weight needs finite values, got nan at {np.argwhere(is_nan)[0].tolist()}")
    _check_scale_type(scales)
    g_idx = np.arange(codes.shape[1]) // block[1]
    # With one type of scales, fewer kernels are compiled.
    by_group = _by_group(scales.astype(float32), len(codes), block)
    return _grouped(Scheme("fp8", 8, 0, coding="e4m3"), codes, by_group, None, g_idx)


def read_compressed(
    values: HostArray,
    bits: int,
    columns: int,
    scales: HostArray,
    block: tuple[int, int],
    zeros: HostArray | None = None,
    g_idx: HostArray | None = None,
) -> Quantized:
    """Reads compressed-tensors' integers. `values` and `zeros` are int8, or int32 words: along K, and along N."""
    zero = 2 ** (bits - 1)

    def unsigned(name: str, array: HostArray, count: int) -> HostArray:
        if array.dtype == np.int8:
            return array.view(np.uint8) + np.uint8(zero)
        _check_words(name, array, "N, words")
        return (_nibbles(array) if bits == 4 else np.ascontiguousarray(array).view(np.uint8))[:, :count]

    _check_scale_type(scales)
    codes = unsigned("weight", values, columns)
    if zeros is not None:
        zeros = unsigned("zero_point", (zeros.reshape(-1, 1) if zeros.ndim < 2 else zeros).T, len(scales)).T
        if zeros.shape != scales.shape or zeros.max() >= 2**bits:
            raise ValueError(f"zero_point needs a {bits}-bit value for each of {scales.shape} scales")
        zeros = _by_group(zeros, len(codes), block)
    g_idx = np.arange(columns) // block[1] if g_idx is None else g_idx
    _check_g_idx(g_idx, columns, scales.shape[1], "weight")
    scheme = Scheme(f"compressed-int{bits}", bits, zero)
    return _grouped(scheme, codes, _by_group(scales, len(codes), block), zeros, g_idx)


def _by_group(grid: HostArray, rows: int, block: tuple[int, int]) -> HostArray:
    """Turns an entry for each block into `[group of columns, row]`."""
    return grid[np.arange(rows) // block[0]].T


def _check_scale_type(scales: HostArray) -> None:
    if scales.dtype not in STORAGE:
        raise TypeError(f"scales needs type {one_of(STORAGE)}, got {scales.dtype}")


def _check_g_idx(g_idx: HostArray, columns: int, groups: int, matrix: str) -> None:
    if g_idx.dtype not in INDICES:
        raise TypeError(f"g_idx needs type {one_of(INDICES)}, got {g_idx.dtype}")
    if g_idx.shape != (columns,):
        raise ValueError(f"g_idx needs shape {(columns,)} to match the K of {matrix}, got {g_idx.shape}")
    require.within("g_idx", g_idx, 0, groups - 1, "the rows of scales")


def _check_words(name: str, words: HostArray, pattern: str) -> None:
    if words.dtype not in (int32, np.uint32):
        raise TypeError(f"{name} needs type int32, got {words.dtype}")
    if words.ndim != 2 or words.size == 0:
        raise ValueError(f"{name} needs shape [{pattern}], got {words.shape}")


def _check_groups(codes: HostArray, scales: HostArray, qzeros: HostArray | None) -> None:
    rows, columns = codes.shape
    _check_scale_type(scales)
    if scales.ndim != 2 or scales.shape[1] != rows or len(scales) == 0:
        needs = f"[groups, {rows}] to match a 4-bit qweight with K = {columns}"
        raise ValueError(f"scales needs shape {needs}, got {scales.shape}")
    if qzeros is not None:
        _check_words("qzeros", qzeros, "groups, N / 8")
        if rows % 8 or qzeros.shape != (len(scales), rows // 8):
            needs = f"({len(scales)}, {rows / 8:g}), 4 bits per scale"
            raise ValueError(f"qzeros needs shape {needs}, got {qzeros.shape}")


def _nibbles(words: HostArray, order: list[int] | None = None) -> HostArray:
    """Lays each word's eight codes side by side, lowest first unless `order` says otherwise."""
    pairs = np.ascontiguousarray(words).astype("<u4").view(np.uint8)
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*words.shape, 8)
    return (nibbles if order is None else nibbles[..., order]).reshape(len(words), -1)


def _gptq_group_size(columns: int, groups: int) -> int:
    """Group sizes are powers of two or whole blocks, and the last group may be short."""
    power = 1 << (ceil_div(columns, groups) - 1).bit_length()
    sizes = {power} if ceil_div(columns, power) == groups else set()
    if groups > 1 and columns % groups == 0 and (not sizes or columns // groups % BLOCK == 0):
        sizes.add(columns // groups)
    if len(sizes) != 1:
        raise ValueError(f"g_idx is needed to tell how K = {columns} falls into the {groups} rows of scales")
    return sizes.pop()


def _grouped(
    scheme: Scheme, codes: HostArray, scales: HostArray, zeros: HostArray | None, g_idx: HostArray
) -> Quantized:
    """Stores each group's columns together, padded to whole spans."""
    columns = codes.shape[1]
    sizes = np.bincount(g_idx, minlength=len(scales))
    span = whole_blocks(int(sizes.max()))
    if (sizes[:-1] != sizes[0]).any():  # padding to the largest could multiply the size
        span = BLOCK
    spans = (sizes + span - 1) // span
    order = np.argsort(g_idx, kind="stable")
    padding_before = np.cumsum(spans * span - sizes) - (spans * span - sizes)
    places = np.arange(columns) + np.repeat(padding_before, sizes)
    stored = np.full(whole_blocks(int(places[-1]) + 1), -1, int32)
    stored[places] = order
    group_of_span = np.repeat(np.arange(len(scales)), spans)
    symmetric, zero_type = zeros is None or (zeros == scheme.zero).all(), np.uint8 if scheme.bits == 8 else np.int8
    return Quantized(
        scheme._replace(span=span),
        columns,
        codes if np.array_equal(stored, np.arange(columns)) else codes.take(stored, axis=1),
        scales[group_of_span].T,
        zeros=None if zeros is None or symmetric else zeros[group_of_span].T.view(zero_type),
        order=None if np.array_equal(stored[:columns], np.arange(columns)) else stored,
    )
