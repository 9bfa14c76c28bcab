"""Element types. Inside wootz each is a NumPy dtype, whatever the caller's array library."""

import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

float32: DType = np.dtype(np.float32)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float64: DType = np.dtype(np.float64)
int8: DType = np.dtype(np.int8)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
boolean: DType = np.dtype(np.bool_)

STORAGE = (float32, float16, bfloat16)
FLOATS = (*STORAGE, float64)
INDICES = (int32, int64)


def as_dtype(name: str, value: Any, allowed: Sequence[DType] = FLOATS) -> DType:
    """Return the dtype of argument `name`, given as a string or as a NumPy or torch type."""
    torch = sys.modules.get("torch")
    spelled = str(value).removeprefix("torch.") if torch and isinstance(value, torch.dtype) else value
    try:
        dtype = np.dtype(spelled)
    except (TypeError, ValueError):
        raise TypeError(f"{name} needs to be {one_of(allowed)}, got {value!r}") from None
    if value is None or dtype not in allowed:
        raise TypeError(f"{name} needs to be {one_of(allowed)}, got {None if value is None else dtype}")
    return dtype


def one_of(choices: Sequence[object]) -> str:
    """Join choices into a phrase: "a, b or c"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
