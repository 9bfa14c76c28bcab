"""On the CPU a Weight is stored as panels.

A panel is `ROWS` rows of the matrix, transposed so that a pair of vectors holds one column:

    the matrix, [N, K]                 in memory
             k = 0  1  2 ...
    row 0        a0 a1 a2              panel 0:  a0 b0 ... z0 | a1 b1 ... z1 | a2 b2 ... z2 | ...
    row 1        b0 b1 b2                        ---- k=0 ---   ---- k=1 ---   ---- k=2 ---
    ...
    row ROWS-1   z0 z1 z2
    row ROWS     A0 A1 A2              panel 1:  A0 B0 ... Z0 | A1 B1 ... Z1 | ...

Each output then has a lane to itself and sums its products in the order of K, whatever the batch. Rows are padded
with zeros to whole panels, and columns to whole blocks. `Codec` draws a quantized panel.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from wootz.backends.cpu.isa import LANES, LINE
from wootz.backends.cpu.jit import Record
from wootz.core.arrays import HostArray
from wootz.core.blocks import EACH_BYTE, Word, from_trits, trits
from wootz.core.dtypes import DType, float32, int32
from wootz.core.quantized import BLOCK, Coding, Quantized, Scheme, whole_blocks
from wootz.core.sizes import ceil_div

ROWS = 2 * LANES  # of the matrix in a panel
QUADS = BLOCK // 4  # in a block
# 2^-55 as float32. No sum of products of bfloat16 values that are zero or at least this large is subnormal.
TINY_BITS = (127 - 55) << 23
_TRITS = 5  # in a byte
_BYTE, _INT8 = np.dtype(np.uint8), np.dtype(np.int8)


def count(rows: int) -> int:
    """Returns the number of panels that hold so many rows."""
    return ceil_div(rows, ROWS)


class DensePanels(NamedTuple):
    """A float matrix is stored as `[panel, column, row]`, in its own type."""

    shape: tuple[int, int]
    dtype: DType
    pairs: bool  # whether the processor may multiply its values two at a time

    @property
    def format(self) -> str:
        return self.dtype.name

    @property
    def stored(self) -> int:
        return whole_blocks(self.shape[1])

    def unpack(self, data: HostArray) -> HostArray:
        rows, columns = self.shape
        return _from_panels(data.view(self.dtype).reshape(count(rows), self.stored, ROWS), rows)[:, :columns]


class BitField(NamedTuple):
    """A bit field is some adjacent bits of a quad's codes, which each byte of one word holds."""

    word: int
    in_byte: int  # its lowest bit there
    in_code: int
    bits: int

    @property
    def mask(self) -> int:
        """This selects the lowest `bits` bits of each byte of a word."""
        return (2**self.bits - 1) * EACH_BYTE


def _shifted(word: Word, left: int) -> Word:
    return word << left if left > 0 else word >> -left


class Codec(Record):
    """A codec says how a panel holds a `Quantized`. Each name in brackets is `ROWS` adjacent values, one per row.

        panel    span | span | ...                     the last span may have fewer blocks
        span     header | block | block | ...
        header   [scale] [min] [zero]                  those that the format has
        block    [factor]... [min factor]... [extra]... [word]...    bytes, and then words of 32 bits

    A quad is the codes of four adjacent columns, one in each byte of a word. A block has a word for each bit of a
    code. Its first quads lie in their low bits, so that a single `and` decodes them. The others fill the high bits that
    are left, in order. Each byte of a word is divided alike, here with its highest bits on the left:

                 word 0   word 1   word 2   word 3   word 4   word 5
        4 bits   44440000 55551111 66662222 77773333                      the digits number the quads
        6 bits   66000000 66111111 66222222 77333333 77444444 77555555

    A factor and a min factor of 4 bits share a byte. Two codings have extra bytes:

        shared top bit   one holds the block's four top bits, and the words hold the other bits
        ternary          one word holds five quads in base 3, and each of the other three quads has a byte
    """

    bits: int  # of a level
    zero: int  # the level of 0, unless the header has one
    span_blocks: int
    groups: int  # in a block
    header: tuple[tuple[str, DType], ...]  # the fields of the Quantized that a header holds
    per_group: tuple[str, ...]  # and those that a block holds besides the codes
    code_bits: int
    table: tuple[int, ...]  # this and the next three are as in the Scheme
    unit: float
    factor_bits: int
    coding: Coding
    factor_type: DType

    @property
    def has_integers(self) -> bool:
        """Tells whether the levels are integers, which the int8 product needs."""
        return self.coding != "e4m3"

    @property
    def words(self) -> int:
        return {"ternary": 1, "shared top bit": self.code_bits - 1}.get(self.coding, self.code_bits)

    @property
    def extras(self) -> int:
        return {"ternary": QUADS - _TRITS, "shared top bit": 1}.get(self.coding, 0)

    def has(self, field: str) -> bool:
        return field in self.per_group or field in dict(self.header)

    def offset(self, field: str) -> int:
        """Returns where a field starts within its header or block, in bytes."""
        if field in self.per_group:
            return ROWS * self.groups * (self.per_group.index(field) * self.factor_bits // 8)
        if field in ("extras", "codes"):
            factors = self.groups * len(self.per_group) * self.factor_bits // 8
            return ROWS * (factors if field == "extras" else factors + self.extras)
        earlier = self.header[: list(dict(self.header)).index(field)]
        return ROWS * sum(dtype.itemsize for _, dtype in earlier)

    @property
    def header_bytes(self) -> int:
        return ROWS * sum(dtype.itemsize for _, dtype in self.header)

    @property
    def block_bytes(self) -> int:
        return self.offset("codes") + 4 * ROWS * self.words

    @property
    def span_bytes(self) -> int:
        return self.header_bytes + self.span_blocks * self.block_bytes

    @property
    def lines(self) -> int:
        """A block takes so many cache lines, with its share of a header."""
        return ceil_div(self.span_bytes, self.span_blocks * LINE)

    def spans(self, blocks: int) -> int:
        return ceil_div(blocks, self.span_blocks)

    def panel_bytes(self, blocks: int) -> int:
        return self.spans(blocks) * self.header_bytes + blocks * self.block_bytes

    def bit_fields(self, quad: int) -> list[BitField]:
        """Lists where the bits of a quad's codes are stored, from the lowest up."""
        width = self.words
        if quad < width:
            return [BitField(word=quad, in_byte=0, in_code=0, bits=width)]
        fields, spare, done = [], 8 - width, 0
        while done < width:
            word, used = divmod((quad - width) * width + done, spare)
            bits = min(spare - used, width - done)
            fields.append(BitField(word, in_byte=width + used, in_code=done, bits=bits))
            done += bits
        return fields

    # NumPy and the kernels share the next three methods.

    def encode(self, quads: Sequence[Word], *factors: Sequence[Word]) -> tuple[list[Word], list[Word]]:
        """Returns a block's bytes and its words, from its quads and each group's entry of the fields `per_group`."""
        if self.factor_bits == 4:
            single_bytes = [factor | min_factor << 4 for factor, min_factor in zip(*factors, strict=True)]
        else:
            single_bytes = [entry for field in factors for entry in field]
        if self.coding == "ternary":
            single_bytes += [quad | quad >> 6 | quad >> 12 | quad >> 18 for quad in quads[_TRITS:]]
            return single_bytes, [from_trits(quads[:_TRITS])]
        if self.coding == "shared top bit":
            single_bytes.append(sum((quad >> self.words & 1) << i for i, quad in enumerate(quads[::2])))
        words: list[Word] = [0] * self.words
        for quad, codes in enumerate(quads):
            for part in self.bit_fields(quad):
                words[part.word] |= (codes >> part.in_code & part.mask) << part.in_byte if part.bits < 8 else codes
        return single_bytes, words

    def quad(
        self,
        quad: int,
        word: Callable[[int], Word],
        byte: Callable[[int], Word],
        shifted: Callable[[Word, int], Word] = _shifted,
        trits: Callable[[Word, int], Word] = trits,
    ) -> Word:
        """Decodes a quad's codes. `word` reads a block's word by its number, and `byte` a byte by its offset.

        A kernel passes faster forms of the last two functions, which work on single bytes.
        """
        if self.coding == "ternary":
            if quad < _TRITS:
                return trits(word(0), quad)
            four = byte(self.offset("extras") + (quad - _TRITS) * ROWS)
            four = four | four << 12
            return (four | four << 6) & 3 * EACH_BYTE
        codes: Word = 0
        for part in self.bit_fields(quad):
            moved = shifted(word(part.word), part.in_code - part.in_byte)
            codes |= moved & part.mask << part.in_code if part.bits < 8 else moved
        if self.coding == "shared top bit":
            codes |= 0 - (byte(self.offset("extras")) >> quad // 2 & 1) & EACH_BYTE << self.words
        return codes

    def factor(self, field: str, group: int, byte: Callable[[int], Word]) -> Word:
        """Returns the bits of a group's factor or min factor."""
        bits = byte(self.offset(field) + group * ROWS)
        return bits if self.factor_bits == 8 else bits >> 4 * self.per_group.index(field) & 15


class CodedPanels(NamedTuple):
    """A quantized matrix is stored as `codec` describes.

    If its columns are permuted, their order follows the panels.
    """

    shape: tuple[int, int]
    format: str
    codec: Codec
    stored: int  # columns, with padding
    permuted: bool

    @classmethod
    def of(cls, matrix: Quantized) -> Self:
        scheme, fields = matrix.scheme, matrix.arrays()
        codec = Codec(
            bits=max(scheme.table).bit_length() if scheme.table else scheme.bits,
            zero=scheme.zero,
            # Longer and odd spans repeat their scales, so that few codecs need kernels.
            span_blocks=math.gcd(scheme.span, 256) // BLOCK,
            groups=BLOCK // scheme.group,
            header=tuple((name, fields[name].dtype) for name in ("scales", "mins", "zeros") if name in fields),
            per_group=tuple(name for name in ("factors", "min_factors") if name in fields),
            code_bits=scheme.bits,
            table=scheme.table,
            unit=scheme.unit,
            factor_bits=scheme.factor_bits,
            coding=scheme.coding,
            factor_type=_INT8 if matrix.factors is None else matrix.factors.dtype,
        )
        return cls(matrix.shape, scheme.format, codec, matrix.codes.shape[1], matrix.order is not None)

    @property
    def dtype(self) -> DType:
        return float32

    @property
    def panel_bytes(self) -> int:
        return self.codec.panel_bytes(self.stored // BLOCK)

    @property
    def order_offset(self) -> int:
        return count(self.shape[0]) * self.panel_bytes

    def unpack(self, data: HostArray) -> Quantized:
        codec, (rows, columns), blocks = self.codec, self.shape, self.stored // BLOCK
        panels = count(rows)
        spans: HostArray = np.zeros((panels, codec.spans(blocks) * codec.span_bytes), _BYTE)
        spans[:, : self.panel_bytes] = data[: self.order_offset].reshape(panels, self.panel_bytes)
        spans = spans.reshape(panels, codec.spans(blocks), codec.span_bytes)
        every = codec.spans(blocks) * codec.span_blocks
        bodies = spans[..., codec.header_bytes :].reshape(panels, every, codec.block_bytes)[:, :blocks]

        def read(records: HostArray, offset: int, dtype: DType) -> HostArray:
            return records[..., offset : offset + ROWS * dtype.itemsize].view(dtype)

        def byte(offset: int) -> HostArray:
            return read(bodies, offset, _BYTE).astype(np.uint32)

        def word(index: int) -> HostArray:
            return read(bodies, codec.offset("codes") + 4 * ROWS * index, np.dtype(np.uint32))

        def by_row(entries: list[HostArray]) -> HostArray:
            """Joins the entries of each block, which are `[panel, block, row]`."""
            return _from_panels(np.stack(entries, axis=2).reshape(panels, blocks * len(entries), ROWS), rows)

        fields = {name: _from_panels(read(spans, codec.offset(name), dtype), rows) for name, dtype in codec.header}
        for name in codec.per_group:
            bits = by_row([codec.factor(name, group, byte) for group in range(codec.groups)]).astype(_BYTE)
            fields[name] = bits.view(codec.factor_type if name == "factors" else _INT8)
        quads = by_row([codec.quad(quad, word, byte) for quad in range(QUADS)])
        if self.permuted:
            fields["order"] = data[self.order_offset :].view(int32).copy()
        sizes = codec.code_bits, codec.zero, codec.span_blocks * BLOCK, BLOCK // codec.groups
        scheme = Scheme(self.format, *sizes, codec.table, codec.unit, codec.factor_bits, codec.coding)
        return Quantized(scheme, columns, quads.view(_BYTE).reshape(rows, self.stored), **fields)


def _from_panels(panels: HostArray, rows: int) -> HostArray:
    return panels.swapaxes(1, 2).copy().reshape(len(panels) * ROWS, panels.shape[1])[:rows]
