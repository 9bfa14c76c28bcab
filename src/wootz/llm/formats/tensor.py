"""A tensor in a file, in one form for every container. It is read only when it is asked for."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import bfloat16, float16, float32
from wootz.core.stored import FileArray
from wootz.ops.formats import ggml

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

    def values(self) -> HostArray:
        """Read a matrix as floats, which are float32 if it is quantized."""
        if self.type in FLOAT_TYPES:
            return self.read()
        return (self.read() if self.type in CHECKPOINT_TYPES else ggml.TYPES[self.type].read(self.read())).values()

    def transposed(self) -> "Tensor":
        """Exchange the last two axes of floats."""
        if self.type not in FLOAT_TYPES:
            raise ValueError(f"tensor {self.name} needs a float type, got {self.type}")
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return Tensor(self.name, self.type, shape, lambda: self.read().swapaxes(-1, -2))

    def matrices(self) -> list["Tensor"]:
        """Cut a stack `[E, N, K]` into its matrices. One that lies in a file stays unread."""
        if isinstance(stack := self.read, FileArray):
            size = math.prod(stack.shape[1:]) * stack.dtype.itemsize
            reads: list[Any] = [
                replace(stack, start=stack.start + index * size, shape=stack.shape[1:]) for index in range(len(stack))
            ]
        else:
            reads = [partial(np.ascontiguousarray, matrix) for matrix in self.read()]
        return [Tensor(self.name, self.type, self.shape[1:], read) for read in reads]
