"""This module plans `linear`: few rows by gemv.cu, and many by cuBLAS, linear.cu or tensor_linear.cu.

None rounds x to 8 bits, which `activations` only allows.
"""

from dataclasses import replace

from wootz.backends.cuda import matrix
from wootz.backends.cuda.arguments import row, rows, tag
from wootz.backends.cuda.kernels import elementwise
from wootz.backends.cuda.kernels.gemv import Product, arranged, as_matrix, stream, suits_tensor_cores
from wootz.backends.cuda.program import MAX_SHARED, WARP, Gemm, Kernel, Program, tile_bytes
from wootz.backends.cuda.tiles import STEP_ROWS, TILE_ROWS, CodedTiles
from wootz.backends.gpu.layouts import BYTE
from wootz.core.dtypes import DType, bfloat16, float16, float32
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec

_FEW_ROWS = 32  # up to here, tiles would be too few to fill a GPU, and streaming the weight again costs less
_FEW_CODED_ROWS = 128  # likewise on tensor cores, against writing a quantized weight out and reading it back
_DEQUANTIZED_BYTES = 128 << 20  # at a time
_WIDTH = 128  # of a tile on tensor cores
_LEAST_SPLIT = 256  # columns of K
_CUBLAS_SIDE = 128  # the least of either side of a weight that cuBLAS gets
_CUBLAS_WORKSPACE = 32 << 20  # bytes


def linear(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, activations: str) -> None:
    reader, weight = matrix.reader(weight), matrix.as_stored(weight)
    x = arranged(program, x, reader.order)
    on_tensor_cores = suits_tensor_cores(program, x, reader, activations)
    if _streams(x, weight, on_tensor_cores):
        return stream(program, x, reader, Product(rows(out), row(bias), x.shape[0], out.shape[-1]), on_tensor_cores)
    if reader.is_dense:
        return _many_rows(program, x, weight, bias, out, _Room(program))
    # The op's bound allows a weight to be rounded to the type of x.
    n, k = out.shape[-1], x.shape[1]
    most = max(1, _DEQUANTIZED_BYTES // (k * x.dtype.itemsize))
    count = round_up(ceil_div(n, ceil_div(n, most)), STEP_ROWS)
    values, room = program.scratch((min(count, n), k), x.dtype), _Room(program)
    for top in range(0, n, count):
        end = min(top + count, n)
        kernel, own = Kernel("linear", "dequantize", (reader.type, tag(x, True))), replace(values, shape=(end - top, k))
        tiles = ceil_div(end - top, TILE_ROWS) * (reader.argument.columns // reader.step)
        program.launch_threads(kernel, tiles * WARP, reader.argument, matrix.dense(own), top, end - top)
        _many_rows(program, x, own, bias and _columns(bias, top, end), _columns(out, top, end), room)


class _Room:
    """The pieces of one product run in turn, so they share their scratch space."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._kept: dict[str, Spec] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: DType) -> Spec:
        wanted, kept = Spec.dense(shape, dtype, 0), self._kept.get(name)
        if kept is None or kept.size < wanted.size:
            kept = self._kept[name] = self._program.scratch(shape, dtype)
        return replace(wanted, slot=kept.slot, offset=kept.offset)


def _columns(spec: Spec, first: int, end: int) -> Spec:
    return replace(spec, shape=(*spec.shape[:-1], end - first), offset=spec.offset + first * spec.strides[-1])


def _streams(x: Spec, weight: Spec, on_tensor_cores: bool) -> bool:
    """Tells whether gemv.cu should take the product."""
    m, k = x.shape
    if m <= _FEW_ROWS or not k:
        return True
    if not isinstance(weight.layout, CodedTiles):
        return False
    if x.dtype == float16 and not weight.layout.fits_float16:
        return True
    return on_tensor_cores and (m <= _FEW_CODED_ROWS or x.dtype == float32)  # for which cuBLAS would use none


def _many_rows(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, room: _Room) -> None:
    if not _suits_cublas(program, x, weight):
        return _with_own_kernel(program, x, weight, bias, out, room)
    with program.only(captured=True):
        _with_own_kernel(program, x, weight, bias, out, room)
    with program.only(captured=False):
        _with_cublas(program, x, weight, bias, out, room)


def _with_own_kernel(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, room: _Room) -> None:
    (m, k), n, reader = x.shape, out.shape[-1], matrix.reader(weight)
    product, matrices = Product(rows(out), row(bias), m, n), (matrix.dense(x), reader.argument)
    if not suits_tensor_cores(program, x, reader):
        tile = 128 if m > 64 and ceil_div(m, 128) * ceil_div(n, 128) >= program.traits.processors else 64
        kernel = Kernel("linear", "gemm", (tag(x, True), reader.element, tile))
        return program.launch(kernel, ceil_div(m, tile) * ceil_div(n, tile), 2 * tile, *matrices, product)

    band, depth = (64, 64) if m <= 64 else (128, 32)  # rows of x in a tile, and columns in a stage of the pipeline
    stage = tile_bytes(band + _WIDTH, 2 * depth)
    stages = min(MAX_SHARED // stage, 4 if depth == 32 else 3)
    kernel = Kernel("tensor_linear", "tensor_gemm", (tag(x, True), band, depth, stages))
    shared = max(stages * stage, tile_bytes(band, 4 * _WIDTH))  # the results pass through it too
    tiles = ceil_div(m, band) * ceil_div(n, _WIDTH)
    splits = max(1, min(2 * program.traits.processors // tiles, k // _LEAST_SPLIT))
    parts = room.take("parts", (splits * m, n), float32) if splits > 1 else None
    target = Product(rows(parts), row(None), m, n) if parts else product
    program.launch(kernel, tiles * splits, 128, *matrices, target, splits, shared=shared)
    if parts:
        program.launch_threads(Kernel("tensor_linear", "add_splits"), m * n, parts, product, splits)


def _is_plain(spec: Spec) -> bool:
    """Tells whether cuBLAS can address the matrix."""
    pitch = spec.strides[0] // spec.dtype.itemsize
    return spec.has_dense_rows and spec.shape[1] <= pitch < 2**31 and spec.shape[0] < 2**31


def _suits_cublas(program: Program, x: Spec, weight: Spec) -> bool:
    return (
        program.traits.has_cublas
        and (x.dtype != bfloat16 or program.traits.architecture >= 80)
        and (weight.dtype, weight.shape[1]) == (x.dtype, x.shape[1])
        and min(weight.shape) >= _CUBLAS_SIDE
        and _is_plain(x)
        and _is_plain(weight)
    )


def _with_cublas(program: Program, x: Spec, weight: Spec, bias: Spec | None, out: Spec, room: _Room) -> None:
    workspace, flat = room.take("workspace", (_CUBLAS_WORKSPACE,), BYTE), as_matrix(out)
    if bias is None and flat and _is_plain(flat) and out.dtype in (x.dtype, float32):
        return program.add(Gemm(x, weight, flat, workspace))
    sums = room.take("sums", out.shape, float32)  # so that the result is rounded only once
    program.add(Gemm(x, weight, Spec.dense((x.shape[0], out.shape[-1]), float32, sums.slot, sums.offset), workspace))
    if bias is None:
        elementwise.copy(program, sums, out)
    else:
        elementwise.add(program, sums, bias, out)
