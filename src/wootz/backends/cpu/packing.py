"""This module lays a matrix out as panels: in NumPy, or if it is large by a kernel, from where it is stored."""

import numpy as np

from wootz.backends.cpu import arena
from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.kernels.repacking import repack
from wootz.backends.cpu.panels import QUADS, ROWS, TINY_BITS, CodedPanels, DensePanels, count
from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, bfloat16, int32
from wootz.core.quantized import BLOCK, Quantized
from wootz.core.stored import FileArray, Stored

_CHUNK = 1 << 18  # values to repack at a time, so that the intermediates stay in the cache
_WORTH_A_KERNEL = 1 << 18  # values. A model of smaller matrices loads in less time than one kernel takes to compile.


def pack(matrix: HostArray | Quantized | Stored) -> tuple[DensePanels | CodedPanels, HostArray]:
    if isinstance(matrix, np.ndarray):
        matrix = Stored((matrix,))
    if isinstance(matrix, Stored):
        # If the kernel meets a fault, NumPy meets it again, and names it.
        if _suits_a_kernel(matrix) and (packed := repack(matrix)):
            return packed
        matrix = matrix.read()
    return _pack_coded(matrix) if isinstance(matrix, Quantized) else _pack_dense(matrix)


def _suits_a_kernel(matrix: Stored) -> bool:
    rows, columns = matrix.shape
    has_dense_rows = all(isinstance(part, FileArray) or part.strides[1] == part.itemsize for part in matrix.parts)
    is_readable = matrix.blocks is not None or matrix.parts[0].dtype in STORAGE
    return rows * columns >= _WORTH_A_KERNEL and columns % BLOCK == 0 and has_dense_rows and is_readable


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
    layout, fields = CodedPanels.of(matrix), matrix.arrays()
    codec, stored = layout.codec, layout.stored
    data = arena.allocate(layout.order_offset + (stored * int32.itemsize if layout.permuted else 0))
    if matrix.order is not None:
        data[layout.order_offset :].view(int32)[:] = matrix.order
    panels = data[: layout.order_offset].reshape(count(matrix.shape[0]), layout.panel_bytes)
    source_spans = np.arange(0, stored, codec.span_blocks * BLOCK) // matrix.scheme.span
    step, blocks = max(1, _CHUNK // max(1, ROWS * stored)), stored // BLOCK

    def per_block(field: HostArray, entries: int) -> list[HostArray]:
        return list(field.reshape(len(field), blocks, entries).transpose(2, 0, 1))

    for first in range(0, len(panels) if stored else 0, step):
        these = np.s_[first * ROWS : (first + step) * ROWS]
        quads = per_block(np.ascontiguousarray(matrix.codes[these]).view(np.uint32), QUADS)
        factors = [per_block(fields[name][these].view(np.uint8), codec.groups) for name in codec.per_group]
        single_bytes, words = codec.encode(quads, *factors)
        headers = _records([fields[name][these][:, source_spans] for name, _ in codec.header])
        bodies = _records([*(byte.astype(np.uint8) for byte in single_bytes), *words])
        if missing := len(source_spans) * codec.span_blocks - blocks:
            bodies = np.pad(bodies, ((0, 0), (0, missing), (0, 0)))
        spans = np.concatenate([headers, bodies.reshape(*headers.shape[:2], -1)], axis=2)
        panels[first : first + step] = spans.reshape(len(spans), -1)[:, : layout.panel_bytes]
    return layout, data


def _records(fields: list[HostArray]) -> HostArray:
    """Lays fields of `[row, record]` one after another, as `[panel, record, byte]`."""
    return np.concatenate([np.ascontiguousarray(_to_panels(field)).view(np.uint8) for field in fields], axis=2)


def _to_panels(matrix: HostArray) -> HostArray:
    """Views a matrix as `[panel, column, row]`, after padding it with rows of zeros if it must."""
    rows, columns = matrix.shape
    if rows % ROWS:
        matrix = np.concatenate([matrix, np.zeros((-rows % ROWS, columns), matrix.dtype)])
    return matrix.reshape(count(rows), ROWS, columns).swapaxes(1, 2)
