"""An array without its data: all that validation and launch planning may depend on."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from wootz.core.device import HOST, DeviceArray
from wootz.core.dtypes import DType
from wootz.core.weight import Layout

Shape = tuple[int, ...]
WIDEST_ACCESS = 16  # bytes


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Spec:
    """A Spec is a strided view of a call's array number `slot`. Strides and offset count bytes."""

    shape: Shape
    strides: Shape
    dtype: DType
    slot: int
    offset: int = 0
    layout: Layout | None = None  # set for a Weight, whose strides mean nothing
    device: str = HOST
    phase: int = 0  # on a device, the array's address modulo WIDEST_ACCESS

    @classmethod
    def dense(cls, shape: Shape, dtype: DType, slot: int, offset: int = 0) -> Self:
        return cls(shape, dense_strides(shape, dtype.itemsize), dtype, slot, offset)

    @classmethod
    def of(cls, array: Any, slot: int) -> Self:
        """Describe a NumPy array or a DeviceArray."""
        phase = array._address % WIDEST_ACCESS if isinstance(array, DeviceArray) else 0
        return cls(array.shape, array.strides, array.dtype, slot, device=array.device, phase=phase)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_dense_rows(self) -> bool:
        return self.shape[-1] <= 1 or self.strides[-1] == self.dtype.itemsize

    @property
    def reach(self) -> tuple[int, int]:
        """Return where its bytes begin and end, counted from its array's address."""
        spans = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)] if self.size else []
        low, high = sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)
        return self.offset + low, self.offset + high + (self.dtype.itemsize if self.size else 0)

    def with_axis(self, axis: int) -> Self:
        """Return a view with one more axis there, of size 1."""
        shape, strides = self.shape, self.strides
        return replace(self, shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))

    def transpose(self, order: list[int]) -> Self:
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def axis_last(self, axis: int) -> Self:
        return self.transpose([other for other in range(self.ndim) if other != axis] + [axis])

    def expand_last(self) -> Self:
        """Return a view with one more axis at the end, of size 1."""
        return replace(self, shape=(*self.shape, 1), strides=(*self.strides, self.dtype.itemsize))

    def broadcast_to(self, shape: Shape) -> Self:
        kept = tuple(0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - self.ndim) + kept)

    def may_overlap_itself(self) -> bool:
        """Return False when each axis steps over everything that the finer axes reach."""
        reach = self.dtype.itemsize
        for step, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and step < reach:
                return self.size > 0
            reach += step * (size - 1)
        return False


def merge_axes(*specs: Spec) -> list[Spec]:
    """Return views of equally shaped arrays with as few axes as all their strides allow, in the same order."""
    sizes: list[int] = []
    steps: list[list[int]] = []  # per merged axis, each array's stride
    for axis, size in enumerate(specs[0].shape):
        here = [spec.strides[axis] for spec in specs]
        if size == 1:
            continue
        if steps and steps[-1] == [step * size for step in here]:
            sizes[-1] *= size
            steps[-1] = here
        else:
            sizes.append(size)
            steps.append(here)
    if not sizes:
        sizes, steps = [1], [[spec.dtype.itemsize for spec in specs]]
    return [
        replace(spec, shape=tuple(sizes), strides=tuple(step[index] for step in steps))
        for index, spec in enumerate(specs)
    ]
