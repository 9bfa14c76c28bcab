"""The GPU planners share these measures of arrays."""

import math
from dataclasses import replace

from wootz.core.spec import WIDEST_ACCESS, Spec, merge_axes


def power_of_two(least: int) -> int:
    """Returns the smallest power of two that is at least `least`."""
    return 1 << max(0, least - 1).bit_length()


def count_rows(spec: Spec) -> int:
    return math.prod(spec.shape[:-1])


def leading(spec: Spec) -> Spec:
    """Views the first element of each row, with as few axes as can be."""
    return merge_axes(replace(spec, shape=spec.shape[:-1], strides=spec.strides[:-1]))[0]


def is_aligned(spec: Spec, size: int) -> bool:
    """Tells whether every row starts at a multiple of `size` bytes."""
    steps = [step for step, count in zip(spec.strides[:-1], spec.shape, strict=False) if count > 1]
    return not any(value % size for value in (spec.phase + spec.offset, *steps))


def has_vectors(width: int, *specs: Spec) -> bool:
    """Tells whether the rows are whole, aligned vectors of so many elements."""
    return all(
        spec.has_dense_rows
        and spec.shape[-1] % width == 0
        and is_aligned(spec, min(width * spec.dtype.itemsize, WIDEST_ACCESS))
        for spec in specs
    )
