"""This module plans elementwise.wgsl."""

from wootz.backends.sizes import count_rows
from wootz.backends.webgpu.program import Program, vectors_in
from wootz.core.dtypes import STORAGE, float64
from wootz.core.spec import Spec, merge_axes


def _dispatch(program: Program, function: str, a: Spec, b: Spec | None, out: Spec, **numbers: float | None) -> None:
    a, out, *second = merge_axes(a, out, *([b.broadcast_to(a.shape)] if b else []))
    arguments = {"a": program.vectors(a), "rows": count_rows(a), "vectors": vectors_in(a), **numbers}
    for b in second:
        is_repeated = b.strides[-1] == 0 or b.dtype == float64
        arguments |= {"repeated": program.numbers(b)} if is_repeated else {"b": program.vectors(b)}
    with program.writing(out) as result:
        program.dispatch_threads(
            "elementwise", count_rows(a) * vectors_in(a), arguments | {"out": result}, function=function
        )


def add(program: Program, a: Spec, b: Spec, out: Spec) -> None:
    _dispatch(program, "add", a, b, out)


def mul(program: Program, a: Spec, b: Spec, out: Spec) -> None:
    _dispatch(program, "identity", a, b, out)


def copy(program: Program, x: Spec, out: Spec) -> None:
    if x.dtype in STORAGE and x.dtype != out.dtype:
        _dispatch(program, "identity", x, None, out)
    else:
        program.move(*merge_axes(x, out))


def softcap(program: Program, x: Spec, out: Spec, cap: float) -> None:
    _dispatch(program, "softcap", x, None, out, cap=cap)


def silu(program: Program, x: Spec, out: Spec) -> None:
    _dispatch(program, "silu", x, None, out)


def gelu(program: Program, x: Spec, out: Spec, approximate: str) -> None:
    _dispatch(program, approximate, x, None, out)


def silu_mul(
    program: Program, gate: Spec, up: Spec, out: Spec, alpha: float, limit: float | None, up_offset: float
) -> None:
    _dispatch(
        program, "silu", gate, up, out, alpha=None if alpha == 1 else alpha, limit=limit, up_offset=up_offset or None
    )


def gelu_mul(program: Program, gate: Spec, up: Spec, out: Spec, approximate: str) -> None:
    _dispatch(program, approximate, gate, up, out)


def sigmoid(program: Program, x: Spec, out: Spec) -> None:
    _dispatch(program, "sigmoid", x, None, out)


def sigmoid_mul(program: Program, gate: Spec, up: Spec, out: Spec) -> None:
    _dispatch(program, "sigmoid", gate.broadcast_to(up.shape), up, out)


def softplus(program: Program, x: Spec, out: Spec) -> None:
    _dispatch(program, "softplus", x, None, out)


def relu(program: Program, x: Spec, out: Spec, squared: bool) -> None:
    _dispatch(program, "relu_squared" if squared else "relu", x, None, out)
