"""The checker's tables on CUDA. The emulator takes the small cases, and in `make soak` all."""

import pytest

import wootz as wz
from wootz.dispatch.choice import BACKENDS

ON_TENSOR_CORES = ["attention", "expert_linear", "linear", "paged_attention"]


def assert_conforms(op, is_emulated, small):
    report = wz.testing.check(op, "cuda", small=small)
    assert report.passed, report
    # A small GPU has no room for rows that lie 2^30 elements apart.
    others = [result for result in report.results if result.outcome != "passed"]
    assert all(not is_emulated and "out of memory" in result.reason for result in others), report


@pytest.mark.parametrize("op", ON_TENSOR_CORES)
def test_without_tensor_cores(is_emulated, turing, op):
    assert_conforms(op, is_emulated, small=is_emulated)


@pytest.mark.parametrize("op", ["attention", "paged_attention"])
def test_attention_with_the_kernel_that_the_device_does_not_choose(is_emulated, request, op):
    request.getfixturevalue("hopper" if is_emulated else "ampere")
    assert_conforms(op, is_emulated, small=is_emulated)


@pytest.mark.parametrize("op", sorted(BACKENDS["cuda"].ops))
def test_cuda(is_emulated, op):
    assert_conforms(op, is_emulated, small=is_emulated)


@pytest.mark.soak
@pytest.mark.parametrize("op", ON_TENSOR_CORES)
def test_every_case_without_tensor_cores(is_emulated, turing, op):
    assert_conforms(op, is_emulated, small=False)


@pytest.mark.soak
@pytest.mark.parametrize("op", sorted(BACKENDS["cuda"].ops))
def test_every_case(is_emulated, op):
    assert_conforms(op, is_emulated, small=False)
