"""These are the block types of GGUF files. The comment on each lists its fields, with their bytes."""

import functools
import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.blocks import EACH_BYTE, Block, BlockType, Word, trits
from wootz.core.dtypes import bfloat16
from wootz.core.quantized import Scheme
from wootz.ops.formats import grids
from wootz.ops.formats.bit_fields import bits, half_at, runs, spread, with_table

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALF_SIGN, _HALF_ONE = 0x8000, 0x3C00


def _five_bits(start: int) -> Callable[[Block, int], Word]:
    return lambda b, quad: runs(b, start + 4, 4, 16, quad) | spread(b.read(start) >> 4 * quad) << 4


def _negated_offset(block: Block) -> Word:
    return block.read(2, 2) ^ _HALF_SIGN


def _six_bits(start: int, nibble: int) -> Callable[[Block, int], Word]:
    """The first four factors have a byte each. The last four have a nibble, and the top two bits of those bytes."""

    def factor(block: Block, group: int) -> Word:
        own = block.read(start + group % 4, 1)
        return own & 63 if group < 4 else block.read(8 + group, 1) >> 4 * nibble & 15 | own >> 6 << 4

    return factor


def _q3_k_factor(block: Block, group: int) -> Word:
    low, high = block.read(96 + group % 8, 1) >> group // 8 * 4, block.read(104 + group % 4, 1) >> group // 4 * 2
    return (low & 15 | (high & 3) << 4) - 32


def _tq1_0_quad(block: Block, quad: int) -> Word:
    """Runs of 32, 16 and 4 bytes hold 5, 5 and 4 places in base 3."""
    start, words, first = (0, 8, 0) if quad < 40 else (32, 4, 40) if quad < 60 else (48, 1, 60)
    place, word = divmod(quad - first, words)
    return trits(block.read(start + 4 * word), place)


@functools.cache
def _halved_powers() -> HostArray:
    """Returns the bfloat16 bits of half of each E8M0 number. Like ggml, it takes 255 for a power too."""
    return np.ldexp(1.0, np.arange(256) - 128).astype(bfloat16).view(np.uint16).astype(np.uint32)


def _nvfp4_factor(block: Block, group: int) -> Word:
    """As E4M3 with a bias of 8, the byte is half of its value. ggml ignores the sign, but takes 0x7F for 0."""
    byte = block.read(group, 1)
    return (byte & 0x7F) * (((byte ^ 0x7F) + 255) >> 8)


_TYPES = (
    # scale 2 | codes 16
    BlockType(Scheme("q4_0", 4, 8), 18, lambda b, quad: runs(b, 2, 4, 16, quad), half_at(0)),
    # scale 2 | offset 2 | codes 16
    BlockType(Scheme("q4_1", 4, 0), 20, lambda b, quad: runs(b, 4, 4, 16, quad), half_at(0), min=_negated_offset),
    # scale 2 | high bits 4 | low bits 16
    BlockType(Scheme("q5_0", 5, 16), 22, _five_bits(2), half_at(0)),
    # scale 2 | offset 2 | high bits 4 | low bits 16
    BlockType(Scheme("q5_1", 5, 0), 24, _five_bits(4), half_at(0), min=_negated_offset),
    # scale 2 | signed codes 32
    BlockType(Scheme("q8_0", 8, 128), 34, lambda b, quad: b.read(2 + 4 * quad) ^ 0x80 * EACH_BYTE, half_at(0)),
    # factors and min factors 16 | codes 64 | scale 2 | min 2
    BlockType(
        Scheme("q2_k", 2, 0, 256, 16, factor_bits=4),
        84,
        quad=lambda b, quad: runs(b, 16, 2, 32, quad),
        scale=half_at(80),
        factor=lambda b, group: b.read(group, 1) & 15,
        min=half_at(82),
        min_factor=lambda b, group: b.read(group, 1) >> 4,
    ),
    # high bits 32 | low bits 64 | factors 12 | scale 2
    BlockType(
        Scheme("q3_k", 3, 4, 256, 16),
        110,
        quad=lambda b, quad: runs(b, 32, 2, 32, quad) | runs(b, 0, 1, 32, quad) << 2,
        scale=half_at(108),
        factor=_q3_k_factor,
    ),
    # scale 2 | min 2 | factors and min factors 12 | codes 128
    BlockType(
        Scheme("q4_k", 4, 0, 256),
        144,
        quad=lambda b, quad: runs(b, 16, 4, 32, quad),
        scale=half_at(0),
        factor=_six_bits(4, nibble=0),
        min=half_at(2),
        min_factor=_six_bits(8, nibble=1),
    ),
    # scale 2 | min 2 | factors and min factors 12 | high bits 32 | low bits 128
    BlockType(
        Scheme("q5_k", 5, 0, 256),
        176,
        quad=lambda b, quad: runs(b, 48, 4, 32, quad) | runs(b, 16, 1, 32, quad) << 4,
        scale=half_at(0),
        factor=_six_bits(4, nibble=0),
        min=half_at(2),
        min_factor=_six_bits(8, nibble=1),
    ),
    # low bits 128 | high bits 64 | factors 16 | scale 2
    BlockType(
        Scheme("q6_k", 6, 32, 256, 16),
        210,
        quad=lambda b, quad: runs(b, 0, 4, 64, quad) | runs(b, 128, 2, 32, quad) << 4,
        scale=half_at(208),
        factor=lambda b, group: b.read(192 + group, 1),
    ),
    # scale 2 | codes 16
    BlockType(with_table("iq4_nl", _NON_LINEAR), 18, lambda b, quad: runs(b, 2, 4, 16, quad), half_at(0)),
    # scale 2 | factors' high bits 2 | their low bits 4 | codes 128
    BlockType(
        with_table("iq4_xs", _NON_LINEAR, span=256),
        136,
        quad=lambda b, quad: runs(b, 8, 4, 16, quad),
        scale=half_at(0),
        factor=lambda b, group: (bits(b, 4, 4, group) | bits(b, 2, 2, group) << 4) - 32,
    ),
    # exponent 1 | codes 16
    BlockType(
        with_table("mxfp4", _TWICE_E2M1),
        17,
        quad=lambda b, quad: runs(b, 1, 4, 16, quad),
        scale=lambda b: b.lookup(b.read(0, 1)),
        table=_halved_powers,
        scale_type=bfloat16,
    ),
    # factors 4 | codes 32
    BlockType(
        with_table("nvfp4", _TWICE_E2M1, span=64, group=16),
        36,
        quad=lambda b, quad: runs(b, 4, 4, 8, quad),
        scale=lambda b: b.read(0) & 0 | _HALF_ONE,
        factor=_nvfp4_factor,
        factor_type=np.dtype(ml_dtypes.float8_e4m3fnuz),
    ),
    # codes 52 | scale 2
    BlockType(Scheme("tq1_0", 2, 1, 256, coding="ternary"), 54, _tq1_0_quad, half_at(52)),
    # codes 64 | scale 2
    BlockType(Scheme("tq2_0", 2, 1, 256), 66, lambda b, quad: runs(b, 0, 2, 32, quad), half_at(64)),
    *grids.TYPES,
)
TYPES = {type.scheme.format.upper(): type for type in _TYPES}


def as_rows(data: HostArray, name: str, shape: tuple[int, ...]) -> HostArray:
    """Cuts a flat array of bytes into the rows of a matrix of this type and shape."""
    type, rows, columns = TYPES[name], math.prod(shape[:-1]), shape[-1]
    if columns % type.scheme.span:
        raise ValueError(f"shape needs a K that is a multiple of {type.scheme.span} for {name}, got {shape}")
    if len(data) != (size := rows * type.row_bytes(columns)):
        raise ValueError(f"data needs {size} bytes for {name} of shape {shape}, got {len(data)}")
    return data.reshape(rows, type.row_bytes(columns))
