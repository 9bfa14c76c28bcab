"""This module plans linear.cu and tensor_linear.cu.

They never round x to 8 bits, which `activations` only allows.
"""

from dataclasses import replace
from typing import NamedTuple

from wootz.backends.cuda import matrix
from wootz.backends.cuda.arguments import Row, Rows, row, rows, tag
from wootz.backends.cuda.kernels import elementwise
from wootz.backends.cuda.program import MAX_SHARED, WARP, Gemm, Kernel, Program, tile_bytes
from wootz.backends.gpu.layouts import BYTE, as_array
from wootz.backends.sizes import count_rows, has_vectors, leading, power_of_two
from wootz.core.dtypes import bfloat16, float32
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec

_STREAMS = 4  # rows of the weight that a team of the GEMV reads together
_FEW_ROWS = 32  # up to here, tiles would be too few to fill a GPU, and streaming the weight again costs less
_WIDTH = 128  # of a tile on tensor cores
_LEAST_SPLIT = 256  # columns of K
_LARGE_WEIGHT = 1 << 22  # elements, from which decoding them for a GEMV costs more than a second launch
_CUBLAS_ROWS, _CUBLAS_SIDE = 9, 128  # the least of x, and of either side of the weight, that cuBLAS gets
_CUBLAS_WORKSPACE = 32 << 20  # bytes


class Product(NamedTuple):
    out: Rows
    bias: Row
    m: int
    n: int


def linear(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, activations: str) -> None:
    reader = matrix.reader(weight)
    x = _arranged(program, x, reader.order)
    if not _suits_cublas(program, x, weight):
        return _multiply(program, x, reader, bias, out)
    with program.only(captured=True):
        _multiply(program, x, reader, bias, out)
    with program.only(captured=False):
        _with_cublas(program, x, as_array(weight), bias, out)


def _as_matrix(spec: Spec) -> Spec | None:
    """Views an array as two axes, if its strides allow."""
    axes = leading(spec)
    flat = replace(spec, shape=(*axes.shape, spec.shape[-1]), strides=(*axes.strides, spec.strides[-1]))
    return flat if flat.ndim == 2 else None


def _arranged(program: Program, x: Spec, order: Spec | None) -> Spec:
    """Returns x as a matrix of whole vectors, with its columns in the weight's order."""
    if order is None and has_vectors(8, x) and (flat := _as_matrix(x)):
        return flat
    copy = program.scratch((count_rows(x), order.size if order else round_up(x.shape[-1], 8)), x.dtype)
    arguments = rows(x), row(order), rows(copy), copy.shape[0], x.shape[-1], copy.shape[1]
    program.launch_threads(Kernel("linear", "arrange"), copy.size, *arguments)
    return copy


def _multiply(program: Program, x: Spec, weight: matrix.Reader, bias: Spec | None, out: Spec) -> None:
    m, n, k = x.shape[0], out.shape[-1], weight.argument.columns
    product = Product(rows(out), row(bias), m, n)
    types, matrices = (tag(x, True), weight.type), (matrix.dense(x), weight.argument)
    if _suits_tensor_cores(program, x, weight, n):
        _on_tensor_cores(program, x, weight, product)
    elif m <= _FEW_ROWS:
        band = min(8, power_of_two(m))
        teams = ceil_div(m, band) * ceil_div(n, _STREAMS)
        # A thread's share has to outweigh the sums that its team then adds up.
        size = program.team_size(teams, ceil_div(k, weight.chunk), 32 * band // weight.chunk, WARP, 256)
        program.launch_teams(Kernel("linear", "gemv", (*types, band)), teams, size, *matrices, product)
    else:
        tile = 128 if m > 64 and ceil_div(m, 128) * ceil_div(n, 128) >= program.traits.processors else 64
        tiles = ceil_div(m, tile) * ceil_div(n, tile)
        program.launch(Kernel("linear", "gemm", (*types, tile)), tiles, 2 * tile, *matrices, product)


def _suits_tensor_cores(program: Program, x: Spec, weight: matrix.Reader, n: int) -> bool:
    m, k = x.shape
    if not program.traits.has_tensor_cores or x.dtype == float32 or not k:
        return False
    if weight.is_dense:
        return weight.element == tag(x, True) and m > 4  # below that, the GEMV waits only for memory
    return m > 2 or n * k >= _LARGE_WEIGHT


def _on_tensor_cores(program: Program, x: Spec, weight: matrix.Reader, product: Product) -> None:
    m, n = product.m, product.n
    band = max(8, power_of_two(m))  # rows of x in a tile
    if weight.is_dense:
        band = min(band, 128)
        depth = 32 if band == 128 else 64  # columns in a stage of the pipeline
    else:  # the more a block's header holds, the fewer registers are left for sums
        band, depth = min(band, 64 if weight.extras == "SCALES" else 32), 128
    stage = tile_bytes(band, 2 * depth) + tile_bytes(_WIDTH, depth * weight.bits // 8)
    stages = min(MAX_SHARED // stage, 4 if depth == 32 else 3)
    kernel = Kernel("tensor_linear", "tensor_gemm", (tag(x, True), weight.type, band, depth, stages))
    shared = max(stages * stage, tile_bytes(band, 4 * _WIDTH))  # the results pass through it too

    tiles = ceil_div(m, band) * ceil_div(n, _WIDTH)
    splits = max(1, min(2 * program.traits.processors // tiles, weight.argument.columns // _LEAST_SPLIT))
    parts = program.scratch((splits * m, n), float32) if splits > 1 else None
    target = Product(rows(parts), row(None), m, n) if parts else product
    program.launch(kernel, tiles * splits, 128, matrix.dense(x), weight.argument, target, splits, shared=shared)
    if parts:
        program.launch_threads(Kernel("tensor_linear", "add_splits"), m * n, parts, product, splits)


def _is_plain(spec: Spec) -> bool:
    """Tells whether cuBLAS can address the matrix."""
    pitch = spec.strides[0] // spec.dtype.itemsize
    return spec.has_dense_rows and spec.shape[1] <= pitch < 2**31 and spec.shape[0] < 2**31


def _suits_cublas(program: Program, x: Spec, weight: Spec) -> bool:
    array, traits = as_array(weight), program.traits
    return (
        traits.has_cublas
        and (x.dtype != bfloat16 or traits.architecture >= 80)
        and (array.layout, array.dtype, array.shape[1]) == (None, x.dtype, x.shape[1])
        and x.shape[0] >= _CUBLAS_ROWS
        and min(array.shape) >= _CUBLAS_SIDE
        and _is_plain(x)
        and _is_plain(array)
    )


def _with_cublas(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec) -> None:
    workspace, flat = program.scratch((_CUBLAS_WORKSPACE,), BYTE), _as_matrix(out)
    if bias is None and flat and _is_plain(flat) and out.dtype in (x.dtype, float32):
        return program.add(Gemm(x, weight, flat, workspace))
    sums = program.scratch(out.shape, float32)  # so that the result is rounded only once
    program.add(Gemm(x, weight, Spec.dense((x.shape[0], out.shape[-1]), float32, sums.slot, sums.offset), workspace))
    if bias is None:
        elementwise.copy(program, sums, out)
    else:
        elementwise.add(program, sums, bias, out)
