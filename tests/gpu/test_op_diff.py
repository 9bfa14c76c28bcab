"""The checker's tables on CUDA. The emulator takes the small cases, and in `make soak` all."""

import os

import pytest

import wootz as wz
from wootz.core.op import OPS


@pytest.mark.parametrize("op", ["attention", "linear", "paged_attention"])
def test_without_tensor_cores(is_emulated, turing, op):
    test_cuda(is_emulated, op)


@pytest.mark.parametrize("op", sorted(OPS))
def test_cuda(is_emulated, op):
    report = wz.testing.check(op, "cuda", small=is_emulated and not os.environ.get("WOOTZ_SOAK"))
    assert report.passed, report
    # A small GPU has no room for rows that lie 2^30 elements apart.
    others = [result for result in report.results if result.outcome != "passed"]
    assert all(not is_emulated and "out of memory" in result.reason for result in others), report
