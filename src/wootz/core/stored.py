"""A matrix as it is stored, in memory or in a file. A backend may lay it out straight from there."""

import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.blocks import BlockType
from wootz.core.dtypes import DType
from wootz.core.quantized import Quantized


class OpenFile:
    """A file stays open for as long as its arrays are held, so one that is replaced meanwhile is still read whole."""

    def __init__(self, path: Path) -> None:
        self.name, self.descriptor = path.name, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@dataclass(frozen=True)
class FileArray:
    """This dense array lies in a file, and a call reads it.

    It is never mapped: the pages would count as memory, and a file that is cut short would end the process.
    """

    file: OpenFile
    start: int
    shape: tuple[int, ...]
    dtype: DType

    def __len__(self) -> int:
        return self.shape[0]

    def __call__(self) -> HostArray:
        data, done = np.empty(math.prod(self.shape) * self.dtype.itemsize, np.uint8), 0
        while done < len(data):
            count = os.preadv(self.file.descriptor, [data[done : done + 2**30].data], self.start + done)
            if not count:
                raise ValueError(f"{self.file.name} was cut short while it was being read")
            done += count
        return data.view(self.dtype).reshape(self.shape)


Quantizer = Callable[[HostArray], Quantized]  # it raises ValueError for values out of range


@dataclass(frozen=True)
class Stored:
    """The matrix is the rows of its parts, one after another. They are floats of one type, or the bytes of blocks."""

    parts: tuple[HostArray | FileArray, ...]
    blocks: BlockType | None = None
    quantizer: Quantizer | None = None  # what floats are to become

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = sum(map(len, self.parts)), self.parts[0].shape[1]
        return rows, (width // self.blocks.size * self.blocks.scheme.span if self.blocks else width)

    def read(self) -> HostArray | Quantized:
        """Returns the matrix in the form that every backend packs from."""
        arrays = [part() if isinstance(part, FileArray) else part for part in self.parts]
        rows = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        if self.blocks:
            return self.blocks.read(rows)
        return self.quantizer(rows) if self.quantizer else rows
