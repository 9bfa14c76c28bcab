"""This module plans gemv.cu: `linear` of few rows, and `expert_linear`."""

from dataclasses import replace
from typing import NamedTuple

from wootz.backends.cuda import matrix
from wootz.backends.cuda.arguments import Row, Rows, row, rows, tag
from wootz.backends.cuda.program import WARP, Kernel, Program
from wootz.backends.cuda.tiles import TILE_ROWS
from wootz.backends.sizes import count_rows, has_vectors, leading, power_of_two
from wootz.core.dtypes import float32, int64
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec

_LISTERS = 256
_TILES = 2  # of a block, which share each load of x


class Product(NamedTuple):
    out: Rows
    bias: Row
    m: int
    n: int


class Bands(NamedTuple):
    number: int
    height: int


class Routing(NamedTuple):
    number: int
    height: int
    lists: Spec | None
    ids: Rows
    sharers: int
    experts: int
    weight_pitch: int
    bias_pitch: int


def as_matrix(spec: Spec) -> Spec | None:
    """Views an array as two axes, if its strides allow."""
    axes = leading(spec)
    flat = replace(spec, shape=(*axes.shape, spec.shape[-1]), strides=(*axes.strides, spec.strides[-1]))
    return flat if flat.ndim == 2 else None


def arranged(program: Program, x: Spec, order: Spec | None) -> Spec:
    """Returns x as a matrix of whole vectors, with its columns in the weight's order."""
    if order is None and has_vectors(8, x) and (flat := as_matrix(x)):
        return flat
    copy = program.scratch((count_rows(x), order.size if order else round_up(x.shape[-1], 8)), x.dtype)
    arguments = rows(x), row(order), rows(copy), copy.shape[0], x.shape[-1], copy.shape[1]
    program.launch_threads(Kernel("linear", "arrange"), copy.size, *arguments)
    return copy


def suits_tensor_cores(program: Program, x: Spec, weight: matrix.Reader, activations: str = "exact") -> bool:
    if x.dtype == float32:  # as three terms of bfloat16, which round it to a multiple of 2^-133
        return program.traits.has_tensor_cores and not weight.is_dense and activations != "exact"
    return program.traits.has_tensor_cores and (not weight.is_dense or weight.element == tag(x, True))


def stream(program: Program, x: Spec, weight: matrix.Reader, product: Product, on_tensor_cores: bool) -> None:
    band = _band(x, product.m, on_tensor_cores)
    _launch(program, x, weight, product, Bands(ceil_div(product.m, band), band), on_tensor_cores)


def expert_linear(
    program: Program, x: Spec, weight: Spec, ids: Spec, bias: Spec | None, out: Spec, activations: str
) -> None:
    reader, experts, (tokens, top_k) = matrix.reader(weight), weight.shape[0], ids.shape
    sharers, x = top_k if x.ndim == 2 else 1, arranged(program, x, reader.order)
    on_tensor_cores, slots = suits_tensor_cores(program, x, reader, activations), tokens * top_k
    jobs = Routing(
        number=slots,
        height=_band(x, 1, on_tensor_cores),
        lists=None,
        ids=rows(ids.expand_last()),
        sharers=sharers,
        experts=experts,
        weight_pitch=matrix.as_stored(weight).strides[0] if reader.is_dense else 0,
        bias_pitch=bias.strides[0] if bias else 0,
    )
    # While few slots share an expert, each is a job, and nothing needs sorting.
    if tokens > 1 and 0 < experts < 2 * slots:
        band = _band(x, min(tokens, ceil_div(3 * slots, 2 * experts) + 1), on_tensor_cores)  # above the mean load
        lists = program.scratch((experts + 1 + slots // band, band), int64)
        program.launch(Kernel("gemv", "list_jobs"), experts + 1, _LISTERS, jobs.ids, lists, slots, experts, band)
        jobs = jobs._replace(number=lists.shape[0], height=band, lists=lists)
    _launch(program, x, reader, Product(rows(out), row(bias), slots, out.shape[-1]), jobs, on_tensor_cores)


def _band(x: Spec, wanted: int, on_tensor_cores: bool) -> int:
    """Chooses the most rows of x in a job."""
    if on_tensor_cores:
        return min(max(4, power_of_two(wanted)), 16 if x.dtype == float32 else 32)
    return 1 if wanted == 1 else 4 if wanted <= 4 else 8


def _most_warps(x: Spec, weight: matrix.Reader, band: int, on_tensor_cores: bool) -> int:
    """Returns how many a multiprocessor has registers for. With 16, 12 or 8, a thread has 128, 168 or 255."""
    if not on_tensor_cores:
        return 12 if band == 1 else 8
    column = band * x.dtype.itemsize  # bytes of x
    return 8 if column > 32 else 12 if column == 32 and not weight.is_light else 16


def _warps(blocks: int, steps: int, most: int, processors: int) -> int:
    """Chooses so many that all blocks run at once. If they cannot, short ones keep the last from running alone."""
    fitting = most // ceil_div(blocks, processors)
    wanted = fitting if fitting > 1 else max(1, min(4, steps // 8))
    return ceil_div(steps, ceil_div(steps, wanted))


def _launch(
    program: Program, x: Spec, weight: matrix.Reader, product: Product, jobs: Bands | Routing, on_tensor_cores: bool
) -> None:
    band, height = jobs.height, _TILES * TILE_ROWS
    most = _most_warps(x, weight, band, on_tensor_cores)
    straddles = isinstance(jobs, Routing) and not weight.is_dense and product.n % height != 0
    blocks = jobs.number * (ceil_div(product.n, height) + straddles)
    warps = _warps(blocks, max(1, ceil_div(x.shape[1], weight.step)), most, program.traits.processors)
    variant = tag(x, True), weight.type, type(jobs).__name__, band, _TILES, most * WARP
    kernel = Kernel("gemv", "tensor_gemv" if on_tensor_cores else "gemv", variant)
    arguments = matrix.dense(x), weight.argument, product, jobs
    program.launch(kernel, blocks, warps * WARP, *arguments, shared=warps * band * (height + 4) * 4)
