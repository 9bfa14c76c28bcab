"""Pieces of float64 arithmetic that several ops' definitions share."""

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, float32, float64


def wide(x: HostArray) -> HostArray:
    return np.asarray(x, float64)


def rounded(x: HostArray, dtype: DType) -> HostArray:
    """Returns what float32 arithmetic would store in `dtype`, widened again."""
    return x if dtype == float64 else wide(x.astype(float32).astype(dtype))


def softmax(x: HostArray, axis: int = -1) -> HostArray:
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def softcap(x: HostArray, cap: float) -> HostArray:
    return cap * np.tanh(x / cap)


def rows(table: HostArray, index: HostArray) -> HostArray:
    """`table[index]` in float64, NaN where an index is out of range, as it may be in a replay."""
    valid = (index >= 0) & (index < len(table))
    result = np.full(index.shape + table.shape[1:], np.nan)
    result[valid] = table[index[valid]]
    return result
