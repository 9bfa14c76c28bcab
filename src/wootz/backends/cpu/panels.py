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
from typing import NamedTuple

import numpy as np

from wootz.backends.cpu import arena
from wootz.backends.cpu.isa import LANES, LINE, TARGET
from wootz.backends.cpu.jit import Record
from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, bfloat16, float16, float32, int32
from wootz.core.quantized import BLOCK, Quantized, Scheme, whole_blocks
from wootz.core.sizes import ceil_div

ROWS = 2 * LANES  # of the matrix in a panel
QUADS = BLOCK // 4  # in a block
# 2^-55 as float32. No sum of products of bfloat16 values that are zero or at least this large is subnormal.
TINY_BITS = (127 - 55) << 23
_CHUNK = 1 << 18  # values to repack at a time, so that the intermediates stay in the cache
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
        return (2**self.bits - 1) * 0x01010101


class Codec(Record):
    """A codec says how a panel holds a `Quantized`. Each name in brackets is `ROWS` adjacent values, one per row.

        panel    span | span | ...                     the last span may have fewer blocks
        span     header | block | block | ...
        header   [scale] [min] [zero]                  those that the format has
        block    [factor]... [min factor]... [word]... a factor per group, if any; `bits` words of 32 bits

    A quad is the codes of four adjacent columns, one in each byte of a word. The first `bits` quads of a block lie in
    the low bits of its words, so that a single `and` decodes them. The others fill the high bits that are left, in
    order. Each byte of a word is divided alike, here with its highest bits on the left:

                 word 0   word 1   word 2   word 3   word 4   word 5
        4 bits   44440000 55551111 66662222 77773333                      the digits number the quads
        6 bits   66000000 66111111 66222222 77333333 77444444 77555555
    """

    bits: int
    zero: int  # the code of 0, unless the header has one
    span_blocks: int
    groups: int  # in a block
    header: tuple[tuple[str, DType], ...]  # the fields of the Quantized that a header holds
    per_group: tuple[str, ...]  # and those that a block holds besides the codes

    def has(self, field: str) -> bool:
        return field in self.per_group or field in dict(self.header)

    def offset(self, field: str) -> int:
        """Returns where a field starts within its header or block, in bytes."""
        if field in self.per_group or field == "codes":
            return ROWS * self.groups * (*self.per_group, "codes").index(field)
        earlier = self.header[: list(dict(self.header)).index(field)]
        return ROWS * sum(dtype.itemsize for _, dtype in earlier)

    @property
    def header_bytes(self) -> int:
        return ROWS * sum(dtype.itemsize for _, dtype in self.header)

    @property
    def block_bytes(self) -> int:
        return self.offset("codes") + 4 * ROWS * self.bits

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
        if quad < self.bits:
            return [BitField(word=quad, in_byte=0, in_code=0, bits=self.bits)]
        fields, spare, done = [], 8 - self.bits, 0
        while done < self.bits:
            word, used = divmod((quad - self.bits) * self.bits + done, spare)
            bits = min(spare - used, self.bits - done)
            fields.append(BitField(word, in_byte=self.bits + used, in_code=done, bits=bits))
            done += bits
        return fields


class CodedPanels(NamedTuple):
    """A quantized matrix is stored as `codec` describes.

    If its columns are permuted, their order follows the panels.
    """

    shape: tuple[int, int]
    format: str
    codec: Codec
    stored: int  # columns, with padding
    permuted: bool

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

        def field(source: HostArray, name: str, dtype: DType, entries: int) -> HostArray:
            values = source[..., codec.offset(name) :][..., : entries * ROWS * dtype.itemsize].copy().view(dtype)
            return _from_panels(values.reshape(panels, source.shape[1] * entries, ROWS), rows)

        fields = {name: field(spans, name, dtype, 1) for name, dtype in codec.header}
        fields |= {name: field(bodies, name, _INT8, codec.groups) for name in codec.per_group}
        words = field(bodies, "codes", np.dtype(np.uint32), codec.bits).reshape(rows, blocks, codec.bits)
        quads = np.zeros((rows, blocks, QUADS), np.uint32)
        for quad in range(QUADS):
            for part in codec.bit_fields(quad):
                quads[..., quad] |= (words[..., part.word] >> part.in_byte & part.mask) << part.in_code
        if self.permuted:
            fields["order"] = data[self.order_offset :].view(int32).copy()
        scheme = Scheme(self.format, codec.bits, codec.zero, codec.span_blocks * BLOCK, BLOCK // codec.groups)
        return Quantized(scheme, columns, quads.view(_BYTE).reshape(rows, self.stored), **fields)


def pack(matrix: HostArray | Quantized) -> tuple[DensePanels | CodedPanels, HostArray]:
    return _pack_coded(matrix) if isinstance(matrix, Quantized) else _pack_dense(matrix)


def _has_tiny_values(matrix: HostArray) -> bool:
    """Tells whether a bfloat16 matrix has a value between 0 and TINY_BITS."""
    step, one = max(1, _CHUNK // max(1, matrix.shape[1])), np.uint16(1)
    parts = (matrix[first : first + step].view(np.uint16) for first in range(0, len(matrix), step))
    return any((((part & 0x7FFF) - one) < (TINY_BITS >> 16) - 1).any() for part in parts)  # zero wraps around


def _pack_dense(matrix: HostArray) -> tuple[DensePanels, HostArray]:
    (rows, columns), raw = matrix.shape, np.dtype(f"u{matrix.itemsize}")
    pairs = TARGET.multiplies_pairs and matrix.dtype == bfloat16 and not _has_tiny_values(matrix)
    layout = DensePanels((rows, columns), matrix.dtype, pairs)
    data = arena.allocate(count(rows) * layout.stored * ROWS * raw.itemsize)
    panels = data.view(raw).reshape(count(rows), layout.stored, ROWS)
    whole = rows // ROWS
    panels[:whole, :columns] = _to_panels(matrix.view(raw)[: whole * ROWS])
    panels[whole:, :columns] = _to_panels(matrix.view(raw)[whole * ROWS :])
    return layout, data


def _pack_coded(matrix: Quantized) -> tuple[CodedPanels, HostArray]:
    scheme, fields, stored = matrix.scheme, matrix.arrays(), matrix.codes.shape[1]
    # Longer and odd spans repeat their scales, so that few codecs need kernels.
    span = math.gcd(scheme.span, 256)
    dtypes = {"scales": matrix.scales.dtype, "mins": float16, "zeros": _INT8}
    header = tuple((name, dtype) for name, dtype in dtypes.items() if name in fields)
    per_group = tuple(name for name in ("factors", "min_factors") if name in fields)
    codec = Codec(scheme.bits, scheme.zero, span // BLOCK, BLOCK // scheme.group, header, per_group)
    layout = CodedPanels(matrix.shape, scheme.format, codec, stored, matrix.order is not None)
    data = arena.allocate(layout.order_offset + (stored * int32.itemsize if layout.permuted else 0))
    if matrix.order is not None:
        data[layout.order_offset :].view(int32)[:] = matrix.order
    panels = data[: layout.order_offset].reshape(count(matrix.shape[0]), layout.panel_bytes)
    source_spans, step = np.arange(0, stored, span) // scheme.span, max(1, _CHUNK // max(1, ROWS * stored))
    for first in range(0, len(panels) if stored else 0, step):
        these = np.s_[first * ROWS : (first + step) * ROWS]
        headers = [fields[name][these][:, source_spans] for name, _ in header]
        bodies = [*(fields[name][these] for name in per_group), _words(codec, matrix.codes[these])]
        panels[first : first + step] = _spans(codec, headers, bodies)[:, : layout.panel_bytes]
    return layout, data


def _words(codec: Codec, codes: HostArray) -> HostArray:
    """Packs codes into their blocks' words, as `[row, block × word]`."""
    quads = np.ascontiguousarray(codes).view(np.uint32)
    if codec.bits == 8:
        return quads
    words = np.zeros((quads.size // QUADS, codec.bits), np.uint32)
    for quad, values in enumerate(quads.reshape(-1, QUADS).T):
        for part in codec.bit_fields(quad):
            words[:, part.word] |= (values >> part.in_code & part.mask) << part.in_byte
    return words.reshape(len(codes), -1)


def _spans(codec: Codec, headers: list[HostArray], bodies: list[HostArray]) -> HostArray:
    """Returns the bytes of whole spans, `[panel, byte]`, from the fields of their headers and of their blocks."""
    panels, spans, blocks = count(len(headers[0])), headers[0].shape[1], bodies[-1].shape[1] // codec.bits

    def records(fields: list[HostArray], number: int) -> HostArray:
        as_bytes = [np.ascontiguousarray(_to_panels(f)).view(_BYTE).reshape(panels, number, -1) for f in fields]
        return np.concatenate(as_bytes, axis=2) if len(fields) > 1 else as_bytes[0]

    body = records(bodies, blocks)
    if missing := spans * codec.span_blocks - blocks:
        body = np.pad(body, ((0, 0), (0, missing), (0, 0)))
    return np.concatenate([records(headers, spans), body.reshape(panels, spans, -1)], axis=2).reshape(panels, -1)


def _to_panels(matrix: HostArray) -> HostArray:
    """Views a matrix as `[panel, column, row]`, after padding it with rows of zeros if it must."""
    rows, columns = matrix.shape
    if rows % ROWS:
        matrix = np.concatenate([matrix, np.zeros((-rows % ROWS, columns), matrix.dtype)])
    return matrix.reshape(count(rows), ROWS, columns).swapaxes(1, 2)


def _from_panels(panels: HostArray, rows: int) -> HostArray:
    return panels.swapaxes(1, 2).copy().reshape(len(panels) * ROWS, panels.shape[1])[:rows]
