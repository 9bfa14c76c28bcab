"""Right kernels pass, whatever the order of their sums. With WOOTZ_SOAK=1, every seed runs every case."""

import os

import pytest
from testing.right_kernels import Plain, Sequential, Tiled

import wootz as wz
from wootz.core.dtypes import STORAGE
from wootz.core.op import OPS

KERNELS = [Plain(), Sequential(), Tiled()]
SOAK = os.environ.get("WOOTZ_SOAK") == "1"


def assert_passes(op, kernels, **options):
    report = wz.testing.check(op, getattr(kernels, op), **options)
    assert report.passed, report
    # Declining is no way to pass: only invalid calls may be left out, and `out=` for a token's id.
    assert all("invalid call" in r.reason or r.reason.endswith("take out") for r in report.results if r.reason)


@pytest.mark.parametrize("seed", range(20))
def test_on_every_seed(seed):
    # The first seeds try each implementation in all types and their mixes; the others take the types in turn.
    part = {"small": True, "dtypes": None if seed < 3 else [STORAGE[seed // 3 % 3]]}
    for op in OPS:
        assert_passes(op, KERNELS[seed % 3], seed=seed, **({} if SOAK else part))


@pytest.mark.parametrize("op", ["rms_norm", "softmax", "log_softmax", "linear", "attention"])
@pytest.mark.parametrize("kind", ["model", "integers", "one-hot"])
def test_the_least_accurate_order_at_model_sizes(op, kind):
    assert_passes(op, Sequential(), case=kind)
