"""Right kernels pass, whatever the order of their sums."""

import pytest
from testing.right_kernels import Plain, Sequential, Tiled

import wootz as wz
from wootz.core.op import OPS

KERNELS = [Plain(), Sequential(), Tiled()]


def assert_passes(op, kernels, **options):
    report = wz.testing.check(op, getattr(kernels, op), **options)
    assert report.passed, report
    # Declining is no way to pass: only invalid calls may be left out, and `out=` for a token's id.
    assert all("invalid call" in r.reason or r.reason.endswith("take out") for r in report.results if r.reason)


@pytest.mark.parametrize("seed", range(len(KERNELS)))
def test_on_the_small_cases(seed):
    for op in OPS:
        assert_passes(op, KERNELS[seed], seed=seed, small=True)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(20))
def test_on_every_seed(seed):
    for op in OPS:
        assert_passes(op, KERNELS[seed % len(KERNELS)], seed=seed)


@pytest.mark.parametrize("op", ["rms_norm", "softmax", "log_softmax", "linear", "attention"])
@pytest.mark.parametrize("kind", ["model", "integers", "one-hot"])
def test_the_least_accurate_order_at_model_sizes(op, kind):
    assert_passes(op, Sequential(), case=kind)
