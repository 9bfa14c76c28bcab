"""This module plans norm.wgsl and softmax.wgsl.

Along another axis than the last, rows pass through a transposed copy.
"""

import contextlib
import math
from typing import Any

from wootz.backends.sizes import count_rows
from wootz.backends.webgpu.program import KINDS, Program, vectors_in
from wootz.core.dtypes import DType
from wootz.core.spec import Spec

_KEPT = 4  # vectors of a norm's row that a thread keeps in registers


def threads_for(vectors: int) -> int:
    """Chooses the size of a workgroup that has a row of so many vectors."""
    return 32 if vectors <= 128 else 256


def _dispatch(program: Program, file: str, x: Spec, threads: int, arguments: dict[str, Any], **options: Any) -> None:
    rows, vectors = count_rows(x), vectors_in(x)
    arguments = arguments | {"x": program.vectors(x), "rows": rows, "vectors": vectors, "width": x.shape[-1]}
    program.dispatch(file, rows, threads, arguments, turns=4 * vectors // threads + 256, **options)


def _norm(program: Program, x: Spec, arguments: dict[str, Any], eps: float, centers: bool) -> None:
    vectors = vectors_in(x)
    threads = 64 if vectors <= 64 * _KEPT else 256
    options = {"kept": 1 if vectors <= threads else _KEPT, "has_more": vectors > _KEPT * threads, "centers": centers}
    _dispatch(program, "norm", x, threads, arguments | _eps_in_parts(eps), **options)


def add_rms_norm(
    program: Program,
    x: Spec,
    residual: Spec | None,
    weight: Spec | None,
    out: Spec,
    sum_out: Spec | None,
    eps: float,
    axis: int,
    weight_offset: float,
    round_normed: DType | None,
) -> None:
    x, out, *adding = (spec.axis_last(axis % spec.ndim) for spec in (x, out, residual, sum_out) if spec)
    with contextlib.ExitStack() as outputs:
        arguments = {
            "residual": program.vectors(adding[0]) if adding else None,
            "sum": outputs.enter_context(program.writing(adding[1])) if adding else None,
            "weight": weight and program.vectors(weight),
            "out": outputs.enter_context(program.writing(out)),
            "weight_offset": weight_offset,
            "round_normed": None if round_normed is None else KINDS.index(round_normed),
        }
        _norm(program, x, arguments, eps, centers=False)


def layer_norm(program: Program, x: Spec, weight: Spec | None, bias: Spec | None, out: Spec, eps: float) -> None:
    with program.writing(out) as result:
        arguments = {
            "weight": weight and program.vectors(weight),
            "bias": bias and program.vectors(bias),
            "out": result,
        }
        _norm(program, x, arguments, eps, centers=True)


def _eps_in_parts(eps: float) -> dict[str, float]:
    """Splits eps into `eps_fraction * 4 ** (eps_exponent - 127)`, which holds even one too small for float32."""
    exponent = max(0, 127 + math.frexp(eps)[1] // 2) if eps else 0
    return {"eps_fraction": math.ldexp(eps, 2 * (127 - exponent)), "eps_exponent": exponent}


def rms_norm(program: Program, **arguments: Any) -> None:
    add_rms_norm(program, residual=None, sum_out=None, **arguments)


def softmax(program: Program, x: Spec, out: Spec, axis: int, logarithmic: bool = False) -> None:
    x, out = (spec.axis_last(axis % spec.ndim) for spec in (x, out))
    with program.writing(out) as result:
        _dispatch(program, "softmax", x, threads_for(vectors_in(x)), {"out": result}, logarithmic=logarithmic)


def log_softmax(program: Program, **arguments: Any) -> None:
    softmax(program, **arguments, logarithmic=True)
