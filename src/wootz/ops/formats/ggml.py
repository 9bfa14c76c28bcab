"""This module reads the block types of GGUF files."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.quantized import Quantized, Scheme

_Parts = dict[str, HostArray]  # fields of a Quantized, with a row per block


class _Type(NamedTuple):
    scheme: Scheme  # its span is the number of values in a block
    fields: list[Any]  # of one block, as a NumPy record
    decode: Callable[[HostArray], _Parts]


def _split(packed: HostArray, bits: int, run: int) -> HostArray:
    """Unpacks bytes in runs: a run's lowest bit fields come first, then its next higher ones, and so on."""
    blocks, size = packed.shape
    words = np.ascontiguousarray(packed).view(np.uint64).reshape(blocks, size // run, run // 8)
    mask = np.uint64(((1 << bits) - 1) * 0x0101010101010101)  # eight bytes at a time
    fields = np.stack([words >> np.uint64(shift) & mask for shift in range(0, 8, bits)], axis=2)
    return fields.view(np.uint8).reshape(blocks, size * 8 // bits)


def _small(blocks: HostArray) -> _Parts:
    """Decodes Q4_0, Q4_1, Q5_0 and Q5_1."""
    names = blocks.dtype.names or ()
    parts = {"codes": _split(blocks["low"], 4, 16), "scales": blocks["scale"]}
    if "high" in names:
        parts["codes"] |= np.unpackbits(blocks["high"], axis=1, bitorder="little") * np.uint8(16)
    if "offset" in names:
        parts["mins"] = -blocks["offset"]
    return parts


def _q8_0(blocks: HostArray) -> _Parts:
    return {"codes": blocks["signed"] ^ np.uint8(0x80), "scales": blocks["scale"]}


def _q4_k_or_q5_k(blocks: HostArray) -> _Parts:
    codes = _split(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        codes |= _split(blocks["high"], 1, 32) * np.uint8(16)
    # Eight factors and eight min factors of 6 bits. The first four of each have a byte to themselves; the
    # last four have a nibble, and the top two bits of those bytes.
    first, nibbles = blocks["factors"][:, :2], blocks["factors"][:, 2:]
    last = np.concatenate([nibbles & 15, nibbles >> 4], axis=1) | first >> 6 << 4
    both = np.concatenate([first & 63, last], axis=2).view(np.int8)
    return {
        "codes": codes,
        "scales": blocks["scale"],
        "factors": both[:, 0],
        "mins": blocks["min"],
        "min_factors": both[:, 1],
    }


def _q6_k(blocks: HostArray) -> _Parts:
    codes = _split(blocks["low"], 4, 64) | _split(blocks["high"], 2, 32) * np.uint8(16)
    return {"codes": codes, "scales": blocks["scale"], "factors": blocks["factors"]}


_SCALE, _OFFSET, _MIN = (("scale", "<f2", (1,)), ("offset", "<f2", (1,)), ("min", "<f2", (1,)))
_LOW, _HIGH = ("low", "u1", 16), ("high", "u1", 4)
_K_HEAD = [_SCALE, _MIN, ("factors", "u1", (3, 4))]
TYPES = {
    "Q4_0": _Type(Scheme("q4_0", 4, 8), [_SCALE, _LOW], _small),
    "Q4_1": _Type(Scheme("q4_1", 4, 0), [_SCALE, _OFFSET, _LOW], _small),
    "Q5_0": _Type(Scheme("q5_0", 5, 16), [_SCALE, _HIGH, _LOW], _small),
    "Q5_1": _Type(Scheme("q5_1", 5, 0), [_SCALE, _OFFSET, _HIGH, _LOW], _small),
    "Q8_0": _Type(Scheme("q8_0", 8, 128), [_SCALE, ("signed", "u1", 32)], _q8_0),
    "Q4_K": _Type(Scheme("q4_k", 4, 0, 256), [*_K_HEAD, ("low", "u1", 128)], _q4_k_or_q5_k),
    "Q5_K": _Type(Scheme("q5_k", 5, 0, 256), [*_K_HEAD, ("high", "u1", 32), ("low", "u1", 128)], _q4_k_or_q5_k),
    "Q6_K": _Type(
        Scheme("q6_k", 6, 32, 256, 16),
        [("low", "u1", 128), ("high", "u1", 64), ("factors", "i1", 16), _SCALE],
        _q6_k,
    ),
}


def read(data: HostArray, name: str, shape: tuple[int, int]) -> Quantized:
    """Reads the matrix in `data`, a flat array of bytes."""
    scheme, fields, decode = TYPES[name]
    rows, columns = shape
    if columns % scheme.span:
        raise ValueError(f"shape needs a K that is a multiple of {scheme.span} for {name}, got {shape}")
    record, per_row = np.dtype(fields), columns // scheme.span
    if len(data) != (size := rows * per_row * record.itemsize):
        raise ValueError(f"data needs {size} bytes for {name} of shape {shape}, got {len(data)}")
    decoded = decode(data.view(record))
    parts = {key: part.reshape(rows, per_row * part.shape[1]) for key, part in decoded.items()}
    return Quantized(scheme, columns, **parts)
