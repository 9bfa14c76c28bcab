"""Every wrong kernel is caught, and for its own fault."""

import pytest
from testing.faults import WRONG
from testing.wrong import anywhere, attention, products, recurrent, rowwise, sampling  # noqa: F401 (they fill WRONG)

import wootz as wz
from wootz.core.op import OPS


def test_every_op_has_a_wrong_kernel():
    assert {wrong.op for wrong in WRONG.values()} == set(OPS)


@pytest.mark.parametrize("name", WRONG)
def test_is_caught(name):
    op, kernel, says, only_large, kind = WRONG[name]
    if only_large:
        assert wz.testing.check(op, kernel, small=True).passed
    report = wz.testing.check(op, kernel, case=kind, fail_fast=True)
    assert not report.passed
    assert says in str(report)
    # A mistake in writing the wrong kernel must not count as its fault.
    assert ("raised" in report.failures[0].reason) == ("Error" in says), report
