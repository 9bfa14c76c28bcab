"""`linear` with a Weight in every format, read from memory and not from the cache."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import wootz as wz
from wootz.bench import limits
from wootz.bench.ops import in_torch, onnx_graph
from wootz.bench.ops.case import ROWS, Call, Case, Setup, bound, duplicate, normal, some, wide, written_in
from wootz.bench.ops.onnx_graph import MICROSOFT, node
from wootz.bench.peers import ONNX, Lacks
from wootz.bench.results import OURS
from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType, float32
from wootz.core.quantized import Quantized
from wootz.core.weight import unpacked
from wootz.dispatch.choice import CPU
from wootz.testing import assert_matches
from wootz.testing.cases.weights import FURTHER_FORMATS, coded, fitted
from wootz.testing.matrices import Matrix, rows_of

SHAPES = ((2560, 960), (4096, 4096), (14336, 4096))  # N, K
_FORMATS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "int4", "gptq", "awq")
Q4_K = f"{OURS} Q4_K"  # the baseline of the further formats
_PREVIEW_ROWS = 128  # of the weight


def cases() -> Iterator[Case]:
    for (n, k), dtype, rows in itertools.product(SHAPES, STORAGE, ROWS):
        build = partial(_dense, rows, dtype=dtype)
        preview = (partial(build, (_PREVIEW_ROWS, k), rotate=False), n / _PREVIEW_ROWS)
        shape = f"{n}×{k}"
        yield Case("linear", "linear", shape, rows, dtype.name, partial(build, (n, k)), preview if rows > 16 else None)
    for (n, k), format, rows in itertools.product(SHAPES, _FORMATS, ROWS):
        if fitted(format, n, k) == (n, k):
            build = partial(_quantized, rows, (n, k), format)
            yield Case("linear", "linear", f"{n}×{k}", rows, format.lower(), build)
    for format, rows in itertools.product(FURTHER_FORMATS, (ROWS[0], ROWS[-1])):
        build = partial(_beside_q4_k, rows, (4096, 4096), format)
        yield Case("linear", "linear", "4096×4096", rows, format.lower(), build)


def _dense(rows: int, shape: tuple[int, int], dtype: DType, rotate: bool = True) -> Setup:
    x, weight = normal((rows, shape[1]), dtype, 0), normal(shape, dtype, 1, scale=shape[1] ** -0.5)
    copies = limits.copies_beyond_cache(weight.nbytes) if rotate else 1
    operands = [(x, weight), *((x, duplicate(weight)) for _ in range(copies - 1))]

    def in_numpy(x: HostArray, weight: HostArray) -> HostArray:
        return (wide(x) @ wide(weight).T).astype(dtype, copy=False)

    def in_onnx() -> Call:
        return onnx_graph.call([node("MatMul", "x,w")], {"x": x}, constants={"w": weight.T}, sessions=copies)

    peers = written_in(in_torch.linear, in_numpy, *operands) | {ONNX: in_onnx}
    return _setup(x, weight, [wz.pack(weight) for _ in range(copies)], "exact", peers)


def _quantized(rows: int, shape: tuple[int, int], format: str) -> Setup:
    x, (matrix, weights) = normal((rows, shape[1]), float32, 0), _random_blocks(shape, format)
    return _setup(x, matrix, weights, "int8", {ONNX: partial(_matmul_n_bits, x, matrix, len(weights))})


def _beside_q4_k(rows: int, shape: tuple[int, int], format: str) -> Setup:
    baseline = _quantized(rows, shape, "Q4_K").ours
    return replace(_quantized(rows, shape, format), baselines={Q4_K: baseline})


@functools.lru_cache(maxsize=2)  # consecutive cases differ only in their rows, and may have a baseline
def _random_blocks(shape: tuple[int, int], format: str) -> tuple[Any, list[wz.Weight]]:
    weight = coded(format, shape).make(np.random.default_rng(1))
    matrix = unpacked(weight)
    others = (wz.Weight(*CPU.pack(matrix)) for _ in range(limits.copies_beyond_cache(weight.nbytes) - 1))
    return matrix, [weight, *others]


def _setup(
    x: HostArray,
    matrix: Matrix,
    weights: Sequence[wz.Weight],
    activations: str,
    peers: dict[str, Callable[[], Call]],
) -> Setup:
    rows, (n, k) = len(x), matrix.shape

    def check(y: HostArray) -> None:
        picked, columns = some(rows), some(n, 64)
        part = wz.Weight(*CPU.pack(rows_of(matrix, columns)))
        assert_matches("linear", y[np.ix_(picked, columns)], x[picked], part, activations=activations)

    ours = bound(partial(wz.linear, activations=activations), [(x, weight) for weight in weights])
    if rows == 1:
        return Setup(ours, check, peers, limits=limits.read(weights[0].nbytes))
    return Setup(ours, check, peers, limits=limits.fma(2 * rows * n * k) if rows == ROWS[-1] else {})


def _matmul_n_bits(x: HostArray, matrix: Quantized, sessions: int) -> Call:
    """The same codes and scales, with int8 activations too (`accuracy_level` 4)."""
    (n, k), scheme = matrix.shape, matrix.scheme
    if matrix.arrays().keys() != {"codes", "scales"} or not matrix.is_basic or scheme.bits not in (4, 8):
        raise Lacks("compared only on symmetric formats of 4 or 8 bits")
    padding = (0, 0), (0, -matrix.codes.shape[1] % scheme.span)
    codes = np.pad(matrix.codes, padding, constant_values=scheme.zero).reshape(n, -1, scheme.span)
    if scheme.bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    sizes = {"K": k, "N": n, "bits": scheme.bits, "block_size": scheme.span}
    nodes = [node("MatMulNBits", "x,codes,scales", "y", domain=MICROSOFT, accuracy_level=4, **sizes)]
    constants = {"codes": codes, "scales": wide(matrix.scales)}
    return onnx_graph.call(nodes, {"x": x}, constants=constants, sessions=sessions)
