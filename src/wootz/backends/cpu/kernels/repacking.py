"""One kernel lays a stored matrix out as panels. An item is a panel.

A thread copies the panel's rows into its own cache, with `pread` if they lie in a file. It transposes them as 32-bit
words, a piece at a time, so that each row has a lane. A recoder then turns each span into what the panel holds.
"""

import ctypes
import functools

import numpy as np

from wootz.backends.cpu import arena, panels
from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import stack
from wootz.backends.cpu.kernels.recoders import BlockRecoder, FloatRecoder, Recoder, Rounder, Span, Target
from wootz.backends.cpu.panels import ROWS, CodedPanels, DensePanels
from wootz.backends.cpu.pool import address_of_function
from wootz.backends.cpu.program import Program, pointer, variable
from wootz.backends.cpu.simd.arrays import BYTE
from wootz.backends.cpu.simd.basics import VECTOR, Int
from wootz.backends.cpu.simd.control import call
from wootz.backends.cpu.simd.lanes import transposed
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core import arrays
from wootz.core.arrays import HostArray
from wootz.core.dtypes import bfloat16, int32, int64
from wootz.core.quantized import BLOCK, Quantized
from wootz.core.spec import Spec
from wootz.core.stored import FileArray, Stored

_PIECE = 1024  # bytes of each row that are transposed at a time, which stay in the L1 cache
_SQUARE_BYTES = 4 * LANES  # of each row, which one transposition takes
# A part has these words: its file or -1, where it starts there or in memory, the bytes from row to row, and its rows.
_FILE, _START, _STRIDE, _HEIGHT, _PART = range(5)
# What the threads report: that some rows could not be read, and that the recoder has noticed something.
_UNREAD, _NOTICED = range(2)


class _Source(Record):
    parts: Pointer
    count: Int
    row_bytes: Int
    pread: Int  # the addresses of C's functions
    memcpy: Int
    memset: Int


class _Scratch(Record):
    rows: Pointer  # the panel's, end to end
    words: Pointer  # of a piece of LANES rows, as [word, row]


@routine
def _fetch(source: _Source, first: int, to: Pointer) -> bool:
    """Copies the panel's rows that start at row `first`, and tells whether it could. Past the last come zeros."""
    done, size = 0, source.row_bytes
    for index in range(source.count):
        part = source.parts + index * _PART
        height = min(part[_HEIGHT] - first, ROWS - done)
        if height <= 0:
            first = max(0, first - part[_HEIGHT])
            continue
        start, address = part[_START] + first * part[_STRIDE], to.address + done * size
        if part[_FILE] < 0:
            for r in range(height):
                call(source.memcpy, address + r * size, start + r * part[_STRIDE], size)
        elif call(source.pread, part[_FILE], address, height * size, start) != height * size:
            return False
        first, done = 0, done + height
    call(source.memset, to.address + done * size, 0, (ROWS - done) * size)
    return True


@traced
def _transpose(rows: Pointer, stride: Int, to: Pointer) -> None:
    to.store(0, transposed(stack([(rows + r * stride).cast(int32).load(0, VECTOR) for r in range(LANES)])))


_span, _target = traced(Span), traced(Target)


@routine
def _repack(
    first: int,
    last: int,
    source: _Source,
    recoder: Recoder,
    blocks: int,
    out: Pointer,
    panel_bytes: int,
    scratch: _Scratch,
    report: Pointer,
) -> None:
    size, spans = recoder.source_bytes, (blocks + recoder.span_blocks - 1) // recoder.span_blocks
    for panel in range(first, last):
        if not _fetch(source, panel * ROWS, scratch.rows):
            report[_UNREAD] = 1
            return
        noticed = False
        for start in range(0, spans, _PIECE // size):
            stop = min(spans, start + _PIECE // size)
            for row in range(0, ROWS, LANES):
                rows = scratch.rows + (row * source.row_bytes + start * size)
                for byte in range(0, min(stop * size, source.row_bytes) - start * size, _SQUARE_BYTES):
                    _transpose(rows + byte, source.row_bytes, scratch.words + byte // 4 * LANES)
                for span in range(start, stop):
                    to = _target(out + (panel * panel_bytes + span * recoder.target_bytes), row)
                    own = min(recoder.span_blocks, blocks - span * recoder.span_blocks)
                    noticed |= recoder.recode(_span(scratch.words, (span - start) * size, own), to)
        if noticed:
            report[_NOTICED] = 1


def repack(matrix: Stored) -> tuple[DensePanels | CodedPanels, HostArray] | None:
    """Returns the layout and its bytes, or None if the matrix cannot be read, or has values that cannot be rounded.

    Its rows are dense, and whole blocks.
    """
    (rows, columns), dtype, kind = matrix.shape, matrix.parts[0].dtype, matrix.blocks
    row_bytes = matrix.parts[0].shape[1] * dtype.itemsize
    parts, report = np.array([_part(part, row_bytes) for part in matrix.parts], int64), np.zeros(2, int64)
    table = kind.table() if kind and kind.table else np.zeros(1, np.uint32)
    specs = [Spec.dense((1,), BYTE, slot) for slot in range(4)]
    parts_at, report_at, table_at, out_at = specs

    coded: CodedPanels | None = None
    recoder: Recoder = FloatRecoder(dtype.itemsize, dtype == bfloat16)
    if kind:
        coded = _layout_of(kind.empty(), matrix)
        recoder = BlockRecoder(kind, coded.codec, pointer(table_at, int32))
    elif matrix.quantizer:
        coded = _layout_of(matrix.quantizer(np.empty((0, 0), dtype)), matrix)
        recoder = Rounder(coded.format, dtype, coded.codec)
    panel_bytes = coded.panel_bytes if coded else ROWS * row_bytes
    data = arena.allocate(panels.count(rows) * panel_bytes)

    program = Program()
    source = _Source(pointer(parts_at, int64), *map(variable, (len(parts), row_bytes, *_c_functions())))
    # A transposition reads on to the end of its square, and a read of a word that is not aligned takes the next too.
    scratch = _Scratch(
        program.scratch(ROWS * row_bytes + _SQUARE_BYTES, BYTE), program.scratch((_PIECE // 4 + 1) * LANES, int32)
    )
    arguments = source, recoder, columns // BLOCK, pointer(out_at, BYTE), panel_bytes, scratch
    program.launch(_repack, panels.count(rows), ROWS * row_bytes, *arguments, pointer(report_at, int64))
    program.finish(specs)((parts, report, table, data))

    if report[_UNREAD] or (coded and report[_NOTICED]):
        return None
    pairs = TARGET.multiplies_pairs and dtype == bfloat16 and not report[_NOTICED]
    return coded or DensePanels((rows, columns), dtype, pairs), data


def _layout_of(empty: Quantized, matrix: Stored) -> CodedPanels:
    """Returns the layout that NumPy would give the matrix, from an empty one of its format."""
    return CodedPanels.of(empty)._replace(shape=matrix.shape, stored=matrix.shape[1])


def _part(part: HostArray | FileArray, row_bytes: int) -> tuple[int, int, int, int]:
    if isinstance(part, FileArray):
        return part.file.descriptor, part.start, row_bytes, len(part)
    return -1, arrays.address(part), part.strides[0], len(part)


@functools.cache
def _c_functions() -> tuple[int, ...]:
    libc = ctypes.CDLL(None)
    return tuple(address_of_function(function) or 0 for function in (libc.pread, libc.memcpy, libc.memset))
