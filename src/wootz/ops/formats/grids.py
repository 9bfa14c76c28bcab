"""In GGUF's types IQ1 to IQ3, an index picks 4 or 8 values at once from a grid.

Those values are a few small integers, so each becomes a code of its own, with its sign as the top bit. The comment on
each type lists its fields, with their bytes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wootz.backends import shelter
from wootz.core.arrays import HostArray
from wootz.core.blocks import EACH_BYTE, Block, BlockType, Word
from wootz.core.quantized import Scheme
from wootz.ops.formats.bit_fields import bits, half_at, spread, with_table

_IQ2_SIZES, _IQ3_XXS_SIZES, _IQ3_S_SIZES = (8, 25, 43, 0), (4, 12, 20, 28, 36, 44, 52, 62), range(1, 16, 2)
# IQ1's values are -1, 0 and 1, all moved up or down by an eighth. These count eighths.
_MOVED_UP, _MOVED_DOWN = (-7, 1, 9, 0), (-9, -1, 7, 0)


def _grid(name: str) -> Callable[[], HostArray]:
    @functools.cache
    def table() -> HostArray:
        """Returns the grid as quads of each value's rank."""
        type = getattr(shelter.import_module("gguf.quants"), name)
        type.init_grid()
        return np.searchsorted(type.grid_map, type.grid).astype(np.uint8).ravel().view(np.uint32)

    return table


def _signed(format: str, sizes: Sequence[int], **others: Any) -> Scheme:
    return with_table(format, [*sizes, *(-size for size in sizes)], span=256, **others)


def _of_eight(block: Block, index: Word, quad: int) -> Word:
    """Returns the quad's half of a grid's entry of eight values."""
    return block.lookup(2 * index + quad % 2)


def _signs(eight: Word, quad: int) -> Word:
    return spread(eight >> quad % 2 * 4)


def _with_parity(word: Word) -> Word:
    """Completes seven signs with the eighth, which makes the number of minuses even."""
    seven = parity = word & 127
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return seven | (parity & 1) << 7


def _odd(number: Word) -> Word:
    return 2 * number + 1


def _iq2_xxs(block: Block, quad: int) -> Word:
    start, eighth = 2 + quad // 8 * 8, quad // 2 % 4
    signs = _with_parity(block.read(start + 4) >> 7 * eighth)
    return _of_eight(block, block.read(start + eighth, 1), quad) | _signs(signs, quad) << 2


def _iq2_xs(block: Block, quad: int) -> Word:
    both = block.read(2 + quad // 2 * 2, 2)
    return _of_eight(block, both & 511, quad) | _signs(_with_parity(both >> 9), quad) << 2


def _iq2_s(block: Block, quad: int) -> Word:
    index = block.read(2 + quad // 2, 1) | bits(block, 66, 2, quad // 2) << 8
    return _of_eight(block, index, quad) | spread(bits(block, 34, 4, quad)) << 2


def _iq3_xxs(block: Block, quad: int) -> Word:
    signs = _with_parity(block.read(66 + quad // 8 * 4) >> quad // 2 % 4 * 7)
    return block.lookup(block.read(2 + quad, 1)) | _signs(signs, quad) << 3


def _iq3_s(block: Block, quad: int) -> Word:
    index = block.read(2 + quad, 1) | bits(block, 66, 1, quad) << 8
    return block.lookup(index) | spread(bits(block, 74, 4, quad)) << 3


def _iq1_s(block: Block, quad: int) -> Word:
    """A group that is moved down is the negative of its mirror image moved up, so its factor takes the sign."""
    shared = block.read(34 + quad // 8 * 2, 2)
    ranks = _of_eight(block, block.read(2 + quad // 2, 1) | (shared >> quad // 2 % 4 * 3 & 7) << 8, quad)
    return ranks + (shared >> 15) * (2 * EACH_BYTE - 2 * ranks)


def _iq1_s_factor(block: Block, group: int) -> Word:
    shared = block.read(34 + 2 * group, 2)
    return _odd(shared >> 12 & 7) * (1 - 2 * (shared >> 15))


def _iq1_m(block: Block, quad: int) -> Word:
    shared = bits(block, 32, 4, quad // 2)
    return _of_eight(block, block.read(quad // 2, 1) | (shared & 7) << 8, quad) | (shared >> 3) * (4 * EACH_BYTE)


TYPES = (
    # scale 2 | indices 32 | for each group, its indices' high bits, its factor and its direction 2
    BlockType(
        with_table("iq1_s", _MOVED_UP, span=256, unit=1 / 8),
        50,
        _iq1_s,
        half_at(0),
        _iq1_s_factor,
        table=_grid("IQ1_S"),
    ),
    # indices 32 | their high bits and directions 16 | four times: four factors and a nibble of the scale 2
    BlockType(
        with_table("iq1_m", _MOVED_UP + _MOVED_DOWN, span=256, group=16, unit=1 / 8, coding="shared top bit"),
        56,
        _iq1_m,
        scale=lambda b: sum(b.read(48 + 2 * i, 2) >> 12 << 4 * i for i in range(4)),
        factor=lambda b, group: _odd(b.read(48 + group // 4 * 2, 2) >> group % 4 * 3 & 7),
        table=_grid("IQ1_M"),
    ),
    # scale 2 | eight times: indices 4 | signs and a factor 4
    BlockType(
        _signed("iq2_xxs", _IQ2_SIZES, unit=1 / 8),
        66,
        _iq2_xxs,
        half_at(0),
        factor=lambda b, group: _odd(b.read(6 + 8 * group) >> 28),
        table=_grid("IQ2_XXS"),
    ),
    # scale 2 | indices with signs 64 | factors 8
    BlockType(
        _signed("iq2_xs", _IQ2_SIZES, group=16, unit=1 / 8),
        74,
        _iq2_xs,
        half_at(0),
        factor=lambda b, group: _odd(bits(b, 66, 4, group)),
        table=_grid("IQ2_XS"),
    ),
    # scale 2 | indices 32 | signs 32 | the indices' high bits 8 | factors 8
    BlockType(
        _signed("iq2_s", _IQ2_SIZES, group=16, unit=1 / 8),
        82,
        _iq2_s,
        half_at(0),
        factor=lambda b, group: _odd(bits(b, 74, 4, group)),
        table=_grid("IQ2_S"),
    ),
    # scale 2 | indices 64 | eight times: signs and a factor 4
    BlockType(
        _signed("iq3_xxs", _IQ3_XXS_SIZES, unit=1 / 4),
        98,
        _iq3_xxs,
        half_at(0),
        factor=lambda b, group: _odd(b.read(66 + 4 * group) >> 28),
        table=_grid("IQ3_XXS"),
    ),
    # scale 2 | indices 64 | their high bits 8 | signs 32 | factors 4
    BlockType(
        _signed("iq3_s", _IQ3_S_SIZES),
        110,
        _iq3_s,
        half_at(0),
        factor=lambda b, group: _odd(bits(b, 106, 4, group)),
        table=_grid("IQ3_S"),
    ),
)
