"""This module plans gemv.wgsl, gemm.wgsl and embedding.wgsl, with a dispatch for each slab of the weight."""

from wootz.backends.sizes import count_rows
from wootz.backends.webgpu import matrix
from wootz.backends.webgpu.kernels import elementwise
from wootz.backends.webgpu.program import Program, vectors_in
from wootz.core.dtypes import float32
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_FEW_ROWS = 16


def linear(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, activations: str) -> None:
    """x is never rounded to 8 bits, which `activations` only allows."""
    if order := matrix.order_of(weight):
        program.move(x, x := program.scratch((*x.shape[:-1], order.size), x.dtype), take=order)
    m = count_rows(x)
    shared = {"x": program.vectors(x), "bias": bias and program.vectors(bias), "m": m, "vectors": vectors_in(x)}
    with program.writing(out) as result:
        for slab in matrix.slabs(program, weight):
            arguments = slab.arguments | shared | {"out": result, "n": slab.rows, "first": slab.first // 4}
            columns = slab.arguments["stored"]
            if m <= _FEW_ROWS:
                band, threads = 1 if m == 1 else 4, 32 if columns <= 2048 else 128
                groups, turns = ceil_div(m, band) * ceil_div(slab.rows, 4), columns // threads + 256
                program.dispatch("gemv", groups, threads, arguments, turns, band=band, **slab.options)
            else:
                groups = ceil_div(m, 64) * ceil_div(slab.rows, 64)
                program.dispatch("gemm", groups, 256, arguments, columns // 3, 2 * 64 * 64 * columns, **slab.options)


def embedding(program: Program, table: Spec, ids: Spec, out: Spec) -> None:
    order = matrix.order_of(table)
    stored = program.scratch((*ids.shape, order.size), float32) if order else out
    shared = {"ids": program.numbers(ids.expand_last()), "rows": ids.size, "vectors": vectors_in(stored)}
    with program.writing(stored) as result:
        for slab in matrix.slabs(program, table):
            arguments = (
                slab.arguments | shared | {"out": result, "first": slab.first, "n": slab.rows, "size": table.shape[0]}
            )
            program.dispatch_threads("embedding", ids.size * vectors_in(stored), arguments, **slab.options)
    if order:
        program.move(stored, in_order := program.scratch(out.shape, float32), put=order)
        elementwise.copy(program, in_order, out)
