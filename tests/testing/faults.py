"""Makes wrong kernels: each is a right implementation with one step replaced."""

import functools
from typing import NamedTuple

from testing.right.steps import f32
from testing.right_kernels import Plain


class Wrong(NamedTuple):
    op: str
    kernel: object
    says: str  # a part of the report
    only_large: bool  # right on every small case
    kind: str | None  # of the cases that catch it, where the table takes long to reach them


WRONG = {}


def wrong(ops, step=None, says="", base=Plain, only_large=False, kind=None):
    """Makes `fault(right_step, *its arguments)` stand in for a step of `base`, by default the whole op."""

    def register(fault):
        for op in ops.split():
            kernels = base()
            right = getattr(kernels, step or op)
            setattr(kernels, step or op, functools.wraps(right)(functools.partial(fault, right)))
            WRONG[f"{op}-{fault.__name__}"] = Wrong(op, getattr(kernels, op), says, only_large, kind)
        return fault

    return register


def through(x, dtype):
    return f32(x.astype(dtype))
