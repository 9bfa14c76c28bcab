"""A tensor in a file, in one form for every container. It is read only when it is asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import bfloat16, float16, float32

FLOAT_TYPES = {"F32": float32, "F16": float16, "BF16": bfloat16}
FOUR_BIT_TYPES = ("GPTQ", "AWQ")


class Tensor(NamedTuple):
    name: str
    type: str  # a key of FLOAT_TYPES, a type of `Weight.from_gguf`, or one of FOUR_BIT_TYPES
    shape: tuple[int, ...]
    read: Callable[[], Any]  # floats of that shape, a row of bytes for each row, or a Weight

    def floats(self) -> HostArray:
        return np.asarray(self.read(), float32)
