"""Norms and softmax run along another axis than the last, as on the channels of an image."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import wootz as wz
from wootz.bench.ops.case import Case, Setup, normal, some, torch_peers
from wootz.bench.ops.in_torch import EPS
from wootz.bench.peers import TORCH
from wootz.core.dtypes import STORAGE, DType
from wootz.testing import assert_matches

AXES = "other axes"
_SHAPES = ((1, 4096, 512), (8, 64, 3136), (512, 960, 8))  # each runs along its middle axis


def cases() -> Iterator[Case]:
    ops = ("rms_norm", "add_rms_norm", "softmax", "log_softmax")
    for op, shape, dtype in itertools.product(ops, _SHAPES, STORAGE):
        build = partial(_along_axis_1, op, shape, dtype)
        yield Case(AXES, f"{op} along axis 1", "×".join(map(str, shape)), 0, dtype.name, build)


def _along_axis_1(op: str, shape: tuple[int, ...], dtype: DType) -> Setup:
    arrays = [normal(shape, dtype, seed) for seed in range(2 if op == "add_rms_norm" else 1)]
    weight = [normal(shape[1:2], dtype, 2)] if "norm" in op else []
    picked = np.s_[-1:, :, some(shape[2])]

    def check(result: Any) -> None:
        part = tuple(y[picked] for y in result) if isinstance(result, tuple) else result[picked]
        assert_matches(op, part, *(x[picked] for x in arrays), *weight, axis=1)

    def in_torch(torch: Any, x: Any, *rest: Any) -> Any:
        if not weight:
            return getattr(torch, op)(x, 1)
        x = x + rest[0] if op == "add_rms_norm" else x
        # Written out, it is faster than `torch.rms_norm` between two transposes.
        normed = (x * x.square().mean(1, keepdim=True).add_(EPS).rsqrt_()).mul_(rest[-1][:, None])
        return (normed, x) if op == "add_rms_norm" else normed

    ours = partial(getattr(wz, op), *arrays, *weight, axis=1)
    return Setup(ours, check, {TORCH: torch_peers(in_torch, [*arrays, *weight])[TORCH]})
