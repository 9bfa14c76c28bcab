"""This module plans the products and `embedding`, with a dispatch for each slab of the weight."""

from typing import Any

from wootz.backends.sizes import count_rows
from wootz.backends.webgpu import matrix
from wootz.backends.webgpu.kernels import elementwise
from wootz.backends.webgpu.program import Program, View, vectors_in
from wootz.core.dtypes import float32
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_FEW_ROWS = 16
_TILE = 64  # of gemm.wgsl, in both directions


def linear(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, activations: str) -> None:
    """x is never rounded to 8 bits, which `activations` only allows."""
    m, shared = count_rows(x), _operands(program, x, weight, bias)
    band = _band_for(m)
    with program.writing(out) as result:
        for slab in matrix.slabs(program, weight):
            arguments = shared | {"out": result, "m": m, "n": slab.rows, "first": slab.first // 4}
            _multiply(program, slab, arguments, ceil_div(m, band), band)


def expert_linear(
    program: Program, x: Spec, weight: Spec, ids: Spec, bias: Spec | None, out: Spec, activations: str
) -> None:
    experts, n, _ = weight.shape
    band, jobs = _band_for(ceil_div(ids.size, max(1, experts))), ids.size
    shared = _operands(program, x, weight, bias) | {"experts": experts, "n": n, "top_k": ids.shape[1]}
    shared["sharing"] = ids.shape[1] if x.ndim == 2 else 1  # so many rows of the output have one of x
    if band == 1:
        shared["ids"] = program.numbers(ids)
    else:
        jobs = min(ids.size, ids.size // band + experts + 2)
        shared["sorted"] = _sort(program, ids, experts, jobs, band)
    with program.writing(out) as result:
        for slab in matrix.slabs(program, weight):
            _multiply(program, slab, shared | {"out": result, "first": slab.first, "slab_rows": slab.rows}, jobs, band)


def _band_for(rows: int) -> int:
    """Chooses how many rows of x a workgroup takes, of so many that meet one matrix."""
    return 1 if rows == 1 else 4 if rows <= _FEW_ROWS else _TILE


def _operands(program: Program, x: Spec, weight: Spec, bias: Spec | None) -> dict[str, Any]:
    if order := matrix.order_of(weight):
        program.move(x, x := program.scratch((*x.shape[:-1], order.size), x.dtype), take=order)
    return {"x": program.vectors(x), "bias": bias and program.vectors(bias), "vectors": vectors_in(x)}


def _sort(program: Program, ids: Spec, experts: int, jobs: int, band: int) -> View:
    """Has the device list the jobs, so that a graph follows the routing."""
    listed = program.words(3 * jobs + ids.size)
    arrays = {"ids": program.numbers(ids), "sorted": listed, "counts": program.words(experts + 4, "bits")}
    sizes = {"entries": ids.size, "top_k": ids.shape[1], "experts": experts, "jobs": jobs, "band": band}
    program.dispatch("sorting", 1, 256, arrays | sizes, (2 * ids.size + 3 * experts) // 256 + 2 * jobs + 64)
    return listed


def _gemv_shape(slab: matrix.Slab, band: int) -> tuple[int, int]:
    """Chooses a workgroup's threads, and how many fours of the weight's rows it takes."""
    return 32 if slab.arguments["stored"] <= 2048 else 128, 1


def _multiply(program: Program, slab: matrix.Slab, arguments: dict[str, Any], jobs: int, band: int) -> None:
    arguments, columns = slab.arguments | arguments | {"jobs": jobs}, slab.arguments["stored"]
    if band < _TILE:
        threads, fours = _gemv_shape(slab, band)
        groups, turns = jobs * ceil_div(arguments["n"], 4 * fours), columns // threads + 256
        program.dispatch("gemv", groups, threads, arguments, turns, band=band, fours=fours, **slab.options)
    else:
        groups, flops = jobs * ceil_div(arguments["n"], _TILE), 2 * _TILE * _TILE * columns
        program.dispatch("gemm", groups, 256, arguments, columns // 3, flops, **slab.options)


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
