"""This module plans elementwise.cu."""

import math

from wootz.backends.cuda.arguments import rows, tag, vector_width
from wootz.backends.cuda.kernels.transfer import move
from wootz.backends.cuda.program import Kernel, Program
from wootz.backends.sizes import count_rows
from wootz.core.dtypes import INDICES, float64
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec, merge_axes

_FUNCTIONS = (
    "IDENTITY",
    "ADD",
    "SILU",
    "CLAMPED_SILU",
    "GELU_TANH",
    "GELU_ERF",
    "SOFTCAP",
    "SIGMOID",
    "SOFTPLUS",
    "RELU",
    "RELU_SQUARED",
)
_GELU = {"tanh": "GELU_TANH", "none": "GELU_ERF"}
_THREADS, _TURNS = 256, 2  # of a block, and the vectors that each takes


def _launch(
    program: Program,
    function: str,
    a: Spec,
    b: Spec | None,
    out: Spec,
    cap: float = 0.0,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> None:
    order = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))  # adjacent threads write adjacently
    given = (a, out) if b is None else (a, out, b.broadcast_to(a.shape))
    a, out, *second = merge_axes(*(spec.transpose(order) for spec in given))
    b = second[0] if second else None
    is_repeated = b is not None and (b.strides[-1] == 0 or b.dtype == float64)
    width = vector_width(a, out, *([] if is_repeated else second))
    b_type = "None"
    if b is not None:
        b_type = "Repeated" if is_repeated else tag(b, width > 1)
    kernel = Kernel("elementwise", "elementwise", (tag(a, width > 1), b_type, tag(out, width > 1), width))
    arguments = (
        rows(a),
        rows(b),
        rows(out),
        count_rows(a),
        a.shape[-1],
        _FUNCTIONS.index(function),
        cap,
        alpha,
        up_offset,
    )
    program.launch(kernel, ceil_div(a.size // width, _THREADS * _TURNS), _THREADS, *arguments)


def add(program: Program, a: Spec, b: Spec, out: Spec) -> None:
    _launch(program, "ADD", a, b, out)


def mul(program: Program, a: Spec, b: Spec, out: Spec) -> None:
    _launch(program, "IDENTITY", a, b, out)


def copy(program: Program, x: Spec, out: Spec) -> None:
    if x.dtype in INDICES:
        move(program, x, out)
    else:
        _launch(program, "IDENTITY", x, None, out)


def softcap(program: Program, x: Spec, out: Spec, cap: float) -> None:
    _launch(program, "SOFTCAP", x, None, out, cap)


def silu(program: Program, x: Spec, out: Spec) -> None:
    _launch(program, "SILU", x, None, out)


def gelu(program: Program, x: Spec, out: Spec, approximate: str) -> None:
    _launch(program, _GELU[approximate], x, None, out)


def silu_mul(
    program: Program, gate: Spec, up: Spec, out: Spec, alpha: float, limit: float | None, up_offset: float
) -> None:
    function = "SILU" if (alpha, limit, up_offset) == (1, None, 0) else "CLAMPED_SILU"
    _launch(program, function, gate, up, out, math.inf if limit is None else limit, alpha, up_offset)


def gelu_mul(program: Program, gate: Spec, up: Spec, out: Spec, approximate: str) -> None:
    _launch(program, _GELU[approximate], gate, up, out)


def sigmoid(program: Program, x: Spec, out: Spec) -> None:
    _launch(program, "SIGMOID", x, None, out)


def sigmoid_mul(program: Program, gate: Spec, up: Spec, out: Spec) -> None:
    _launch(program, "SIGMOID", gate.broadcast_to(up.shape), up, out)


def softplus(program: Program, x: Spec, out: Spec) -> None:
    _launch(program, "SOFTPLUS", x, None, out)


def relu(program: Program, x: Spec, out: Spec, squared: bool) -> None:
    _launch(program, "RELU_SQUARED" if squared else "RELU", x, None, out)
