"""This module plans rope.wgsl."""

import contextlib
from typing import Any

from wootz.backends.sizes import count_rows
from wootz.backends.webgpu.program import Program, part, vectors_in
from wootz.core.spec import Spec


def rope(program: Program, x: Spec, cos: Spec, sin: Spec, positions: Spec, out: Spec, interleaved: bool) -> None:
    (max_positions, pairs), heads, dim = cos.shape, count_rows(x), x.shape[-1]
    of_heads = program.numbers(positions.expand_last().broadcast_to(x.shape[:-1]).expand_last())

    def dispatch(tables: dict[str, Any], **channels: tuple[int, ...]) -> None:
        vectors = vectors_in(part(x, -1, *channels["a"]))
        arguments = tables | {"positions": of_heads, "heads": heads, "vectors": vectors, "max_positions": max_positions}
        with contextlib.ExitStack() as outputs:
            for name, span in channels.items():
                arguments[name] = program.vectors(part(x, -1, *span))
                arguments[f"out_{name}"] = outputs.enter_context(program.writing(part(out, -1, *span)))
            program.dispatch_threads("rope", heads * vectors, arguments)

    if pairs:
        tables = {"cos": program.vectors(cos), "sin": program.vectors(sin)}
        if interleaved:
            dispatch(tables, a=(0, 2 * pairs))
        else:
            dispatch(tables, a=(0, pairs), b=(pairs, 2 * pairs))
    if 2 * pairs < dim:
        dispatch({}, a=(2 * pairs, dim))
