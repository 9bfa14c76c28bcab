"""The layout of a Weight on the CPU.

A panel is `ROWS` rows of the matrix, transposed so that a pair of vectors holds one column. Each output then
has a lane to itself and sums its products in the order of K, whatever the batch. Rows are padded with zeros to
whole panels, and columns to whole blocks.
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

ROWS = 2 * LANES
QUADS = BLOCK // 4
# 2^-55 as float32. No sum of products of bfloat16 values that are zero or at least this large is subnormal.
TINY_BITS = 127 - 55 << 23
_CHUNK = 1 << 18  # values to repack at a time, so that the intermediates stay in the cache
_BYTE, _INT8 = np.dtype(np.uint8), np.dtype(np.int8)


def count(rows: int) -> int:
    return -(-rows // ROWS)


def in_each_byte(byte: int) -> int:
    return byte * 0x01010101


class DensePanels(NamedTuple):
    """`[panel, column, row]`, in the matrix's own type."""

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


class Codec(Record):
    """How a panel holds a `Quantized`. It is a run of spans, each a header and then its blocks.

    Every entry below stands for `ROWS` adjacent values, one per row.
    Header: scale, min, zero. Block: factors, min factors, then `bits` words of 32 bits.
    A word holds a quad, four adjacent codes, in the low bits of its bytes. The block's other quads fill the
    high bits that are left, in order. So most quads take a single `and` to decode.
    """

    bits: int
    zero: int
    span_blocks: int
    groups: int  # in a block
    header: tuple[tuple[str, DType], ...]  # the fields of the Quantized that it has
    per_group: tuple[str, ...]

    def offset(self, field: str | None) -> int:
        """Of a field within its header or block; for None, the size of a header."""
        if field in self.per_group or field == "codes":
            return ROWS * self.groups * (*self.per_group, "codes").index(field)
        names = [*dict(self.header), None]
        return ROWS * sum(dtype.itemsize for _, dtype in self.header[: names.index(field)])

    @property
    def header_bytes(self) -> int:
        return self.offset(None)

    @property
    def block_bytes(self) -> int:
        return self.offset("codes") + 4 * ROWS * self.bits

    @property
    def span_bytes(self) -> int:
        return self.header_bytes + self.span_blocks * self.block_bytes

    @property
    def lines(self) -> int:
        """The cache lines of a block with its share of a header."""
        return -(-self.span_bytes // (self.span_blocks * LINE))

    def spans(self, blocks: int) -> int:
        return -(-blocks // self.span_blocks)

    def panel_bytes(self, blocks: int) -> int:
        return self.spans(blocks) * self.header_bytes + blocks * self.block_bytes

    def places(self, quad: int) -> list[tuple[int, int, int, int]]:
        """For each piece of a quad's codes: its word, its lowest bit there and in the code, and its bits."""
        if quad < self.bits:
            return [(quad, 0, 0, self.bits)]
        pieces, spare, done = [], 8 - self.bits, 0
        while done < self.bits:
            word, used = divmod((quad - self.bits) * self.bits + done, spare)
            pieces.append((word, self.bits + used, done, min(spare - used, self.bits - done)))
            done += pieces[-1][-1]
        return pieces


class CodedPanels(NamedTuple):
    """Panels as `codec` describes them, and then the order of the columns if they are permuted."""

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
            for word, there, here, bits in codec.places(quad):
                quads[..., quad] |= (words[..., word] >> there & in_each_byte(2**bits - 1)) << here
        if self.permuted:
            fields["order"] = data[self.order_offset :].view(int32).copy()
        scheme = Scheme(self.format, codec.bits, codec.zero, codec.span_blocks * BLOCK, BLOCK // codec.groups)
        return Quantized(scheme, columns, quads.view(_BYTE).reshape(rows, self.stored), **fields)


def pack(matrix: HostArray | Quantized) -> tuple[DensePanels | CodedPanels, HostArray]:
    return _pack_coded(matrix) if isinstance(matrix, Quantized) else _pack_dense(matrix)


def _has_tiny_values(matrix: HostArray) -> bool:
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
    data = arena.allocate(layout.order_offset + 4 * stored * layout.permuted)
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
    """`[row, block × word]`."""
    quads = np.ascontiguousarray(codes).view(np.uint32)
    if codec.bits == 8:
        return quads
    words = np.zeros((quads.size // QUADS, codec.bits), np.uint32)
    for quad, values in enumerate(quads.reshape(-1, QUADS).T):
        for word, there, here, bits in codec.places(quad):
            words[:, word] |= (values >> here & in_each_byte(2**bits - 1)) << there
    return words.reshape(len(codes), -1)


def _spans(codec: Codec, headers: list[HostArray], bodies: list[HostArray]) -> HostArray:
    """The bytes of whole spans, `[panel, byte]`, from the fields of their headers and of their blocks."""
    panels, spans, blocks = count(len(headers[0])), headers[0].shape[1], bodies[-1].shape[1] // codec.bits

    def records(fields: list[HostArray], number: int) -> HostArray:
        as_bytes = [np.ascontiguousarray(_to_panels(f)).view(_BYTE).reshape(panels, number, -1) for f in fields]
        return np.concatenate(as_bytes, axis=2) if len(fields) > 1 else as_bytes[0]

    body = records(bodies, blocks)
    if missing := spans * codec.span_blocks - blocks:
        body = np.pad(body, ((0, 0), (0, missing), (0, 0)))
    return np.concatenate([records(headers, spans), body.reshape(panels, spans, -1)], axis=2).reshape(panels, -1)


def _to_panels(matrix: HostArray) -> HostArray:
    """A view `[panel, column, row]`, after padding with rows of zeros if it must."""
    rows, columns = matrix.shape
    if rows % ROWS:
        matrix = np.concatenate([matrix, np.zeros((-rows % ROWS, columns), matrix.dtype)])
    return matrix.reshape(count(rows), ROWS, columns).swapaxes(1, 2)


def _from_panels(panels: HostArray, rows: int) -> HostArray:
    return panels.swapaxes(1, 2).copy().reshape(len(panels) * ROWS, panels.shape[1])[:rows]
