"""This module plans norm.cu, layer_norm.cu and softmax.cu, whose teams share out a row alike."""

from typing import Any

from wootz.backends.cuda.arguments import row, rows, tag, type_code, vector_width
from wootz.backends.cuda.program import Kernel, Program
from wootz.backends.sizes import count_rows, has_vectors, leading
from wootz.core.dtypes import DType, float32
from wootz.core.spec import Spec


def _launch(program: Program, kernel: Kernel, x: Spec, width: int, *arguments: Any) -> None:
    count, vectors = count_rows(x), x.shape[-1] // width
    is_across = width == 1 and count > 1 and 0 < abs(leading(x).strides[-1]) < abs(x.strides[-1])
    kernel = kernel._replace(variant=(*kernel.variant, width, is_across))
    if is_across:
        program.launch_across(kernel, count, vectors, *arguments)
    else:
        held = 8 if width == 1 else 32 // width
        program.launch_teams(kernel, count, program.team_size(count, vectors, held, min(8, vectors), 512), *arguments)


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
    residual, sum_out = adding or (None, None)
    width = vector_width(x, out, *adding)
    types = [tag(spec, width > 1) if spec else "None" for spec in (x, residual, out)]
    types.insert(2, tag(weight, width > 1 and has_vectors(width, weight)) if weight else types[0])
    arrays = rows(x), rows(residual), row(weight), rows(out), rows(sum_out)
    options = eps, weight_offset if weight else 1.0, type_code(float32 if round_normed is None else round_normed)
    _launch(program, Kernel("norm", "rms_norm", (*types,)), x, width, *arrays, count_rows(x), x.shape[-1], *options)


def rms_norm(program: Program, **arguments: Any) -> None:
    add_rms_norm(program, residual=None, sum_out=None, **arguments)


def layer_norm(program: Program, x: Spec, weight: Spec | None, bias: Spec | None, out: Spec, eps: float) -> None:
    width, given = vector_width(x, out), [spec for spec in (weight, bias) if spec] or [x]
    are_fast = width > 1 and has_vectors(width, *given) and given[-1].dtype == given[0].dtype
    kernel = Kernel("layer_norm", "layer_norm", (tag(x, width > 1), tag(given[0], are_fast), tag(out, width > 1)))
    _launch(program, kernel, x, width, rows(x), row(weight), row(bias), rows(out), count_rows(x), x.shape[-1], eps)


def softmax(program: Program, x: Spec, out: Spec, axis: int, logarithmic: bool = False) -> None:
    x, out = (spec.axis_last(axis % spec.ndim) for spec in (x, out))
    width = vector_width(x, out)
    kernel = Kernel("softmax", "softmax", (tag(x, width > 1), tag(out, width > 1)))
    _launch(program, kernel, x, width, rows(x), rows(out), count_rows(x), x.shape[-1], logarithmic)


def log_softmax(program: Program, **arguments: Any) -> None:
    softmax(program, **arguments, logarithmic=True)
