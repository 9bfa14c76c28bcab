"""A tensor in a file, in one form for every container. It is read only when it is asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import bfloat16, float16, float32

FLOAT_TYPES = {"F32": float32, "F16": float16, "BF16": bfloat16}
# The types of matrices that a checkpoint stores as several tensors, with the bits of their codes.
CHECKPOINT_TYPES = {"GPTQ": 4, "AWQ": 4, "COMPRESSED-INT4": 4, "COMPRESSED-INT8": 8, "FP8": 8}


class Tensor(NamedTuple):
    name: str
    type: str  # a key of FLOAT_TYPES, a type of `Weight.from_gguf`, or one of CHECKPOINT_TYPES
    shape: tuple[int, ...]
    # It gives floats of that shape, a row of bytes for each row, or a Quantized. A FileArray loads without a copy.
    read: Callable[[], Any]

    def floats(self) -> HostArray:
        return np.asarray(self.read(), float32)
