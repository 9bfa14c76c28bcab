"""Choosing tokens: the likeliest, a draw at a temperature, and a draw with top-k and top-p."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import wootz as wz
from wootz.bench.ops import in_torch, onnx_graph
from wootz.bench.ops.case import ROWS, Call, Case, Setup, normal, some, wide, written_in
from wootz.bench.ops.in_torch import TEMPERATURE, TOP_K, TOP_P
from wootz.bench.ops.onnx_graph import node
from wootz.bench.peers import ONNX, Lacks
from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType
from wootz.testing import assert_matches

VOCABULARIES = (49_152, 151_936)


def cases() -> Iterator[Case]:
    builders = {"argmax": _argmax, "sample": _sample, "sample with top-k and top-p": _sample_top}
    for name, vocabulary, rows, dtype in itertools.product(builders, VOCABULARIES, ROWS, STORAGE):
        build = partial(_with_logits, builders[name], (rows, vocabulary), dtype)
        yield Case("sampling", name, str(vocabulary), rows, dtype.name, build)


def _with_logits(build: Callable[[HostArray], Setup], shape: tuple[int, int], dtype: DType) -> Setup:
    return build(normal(shape, dtype, 0, scale=3))


def among_best(logits: HostArray, count: int) -> Callable[[HostArray, HostArray], bool]:
    """Peers break ties and draw in their own ways, so only the rank of what they choose can be checked."""
    picked = some(len(logits))
    rows = wide(logits[picked])

    def agrees(_: HostArray, ids: HostArray) -> bool:
        chosen = np.take_along_axis(rows, ids.reshape(-1, 1)[picked], 1)
        return bool(((rows > chosen).sum(1) < count).all())

    return agrees


def _argmax(logits: HostArray) -> Setup:
    picked = some(len(logits))

    def in_onnx() -> Call:
        return onnx_graph.call([node("ArgMax", "x", axis=1, keepdims=0)], {"x": logits})

    return Setup(
        partial(wz.argmax, logits),
        lambda ids: assert_matches("argmax", ids[picked], logits[picked]),
        written_in(in_torch.argmax, lambda x: wide(x).argmax(-1), (logits,)) | {ONNX: in_onnx},
        among_best(logits, 1),
    )


def _sample(logits: HostArray) -> Setup:
    rng = np.random.default_rng(0)

    def in_numpy(x: HostArray) -> HostArray:
        # Row by row, so that every step after the first works in the cache.
        sums = (_running_weights(wide(row)) for row in x)
        return np.array([row.searchsorted(rng.random(dtype=np.float32) * row[-1]) for row in sums])

    return _drawing(logits, in_torch.sample, in_numpy, logits.shape[1] * 9 // 10)


def _sample_top(logits: HostArray) -> Setup:
    rng = np.random.default_rng(0)

    def draw(row: HostArray) -> int:
        ids = np.flatnonzero(row >= np.partition(row, -TOP_K)[-TOP_K])
        ids = ids[np.argsort(-row[ids])[:TOP_K]]
        sums = _running_weights(row[ids])
        return ids[sums.searchsorted(rng.random() * sums[sums.searchsorted(TOP_P * sums[-1])])]

    def in_numpy(x: HostArray) -> HostArray:
        return np.array([draw(wide(row)) for row in x])

    return _drawing(logits, in_torch.sample_top, in_numpy, TOP_K, top_k=TOP_K, top_p=TOP_P)


def _running_weights(row: HostArray) -> HostArray:
    weights = row - row.max()
    weights *= 1 / TEMPERATURE
    return np.exp(weights, out=weights).cumsum(out=weights)


def _drawing(logits: HostArray, torch_form: Any, in_numpy: Any, worst_rank: int, **filters: Any) -> Setup:
    # With a seed of its own, a row draws the same token when it is checked without the others.
    picked, seeds = some(len(logits)), np.arange(len(logits))
    options = {"temperature": TEMPERATURE, **filters}

    def in_onnx() -> Call:
        raise Lacks("no such op")

    return Setup(
        partial(wz.sample, logits, seed=seeds, **options),
        lambda ids: assert_matches("sample", ids[picked], logits[picked], seed=seeds[picked], **options),
        written_in(torch_form, in_numpy, (logits,)) | {ONNX: in_onnx},
        among_best(logits, worst_rank),
    )
