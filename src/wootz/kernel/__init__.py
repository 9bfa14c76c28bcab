"""Define an op of your own, and write its CPU kernel on tiles. docs/kernels.md is the tutorial."""

from wootz.backends.cpu.custom.faults import debug
from wootz.backends.cpu.custom.planning import per_row, row, rows
from wootz.backends.cpu.custom.views import Shape
from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import routine, traced
from wootz.backends.cpu.simd.basics import (
    STEP,
    WIDE,
    absolute,
    fill_from,
    fma,
    full,
    maximum,
    minimum,
    where,
    zeros,
)
from wootz.backends.cpu.simd.functions import exp, log, normal_cdf, sqrt, tanh
from wootz.backends.cpu.simd.lanes import row_max, row_sum
from wootz.core.errors import KernelError
from wootz.kernel.declaration import Input, op

__all__ = [
    "LANES",
    "STEP",
    "WIDE",
    "Input",
    "KernelError",
    "Shape",
    "absolute",
    "debug",
    "exp",
    "fill_from",
    "fma",
    "full",
    "log",
    "maximum",
    "minimum",
    "normal_cdf",
    "op",
    "per_row",
    "routine",
    "row",
    "row_max",
    "row_sum",
    "rows",
    "sqrt",
    "tanh",
    "traced",
    "where",
    "zeros",
]
