"""Parts of a weight matrix, whether it is an array or a Weight."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.quantized import Quantized
from wootz.core.weight import Packed, shaped, unpacked
from wootz.dispatch.choice import CPU
from wootz.ops.weights import Weight

Matrix = HostArray | Quantized


def values_of(matrix: Matrix) -> HostArray:
    return matrix.values() if isinstance(matrix, Quantized) else matrix


def rows_of(matrix: Matrix, rows: Any) -> Matrix:
    return matrix.rows(rows) if isinstance(matrix, Quantized) else matrix[rows]


def cut(weight: Packed, axis: int, part: slice) -> Weight:
    """Some experts, rows or columns of a Weight, in the same format. Raises ValueError if that splits a block."""
    matrix = unpacked(weight)
    *outer, columns = weight._layout.shape
    if axis == len(outer):
        return Weight(*shaped((*outer, len(range(columns)[part])), *CPU.pack(_columns_of(matrix, part))))
    rows = np.arange(math.prod(outer)).reshape(outer)[(slice(None),) * axis + (part,)]
    return Weight(*shaped((*rows.shape, columns), *CPU.pack(rows_of(matrix, rows.ravel()))))


def _columns_of(matrix: Matrix, part: slice) -> Matrix:
    if not isinstance(matrix, Quantized):
        return matrix[:, part]
    span, group = matrix.scheme.span, matrix.scheme.group
    if matrix.order is not None or part.start % span or part.stop % span:
        raise ValueError(f"columns need to be whole spans of {span}, got {part.start} to {part.stop}")
    widths = {"codes": 1, "factors": group, "min_factors": group}
    parts: dict[str, Any] = {
        name: array[:, part.start // widths.get(name, span) : part.stop // widths.get(name, span)]
        for name, array in matrix.arrays().items()
    }
    return replace(matrix, columns=part.stop - part.start, **parts)
