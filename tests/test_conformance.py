"""Our backends against the checker's case tables."""

import pytest

import wootz as wz
from wootz.core.op import OPS


def assert_conforms(report):
    assert report.passed, report
    assert report.counts["passed"] == len(report.results), report


@pytest.mark.parametrize("op", sorted(OPS))
def test_cpu(op):
    assert_conforms(wz.testing.check(op, "cpu"))


@pytest.mark.parametrize("op", sorted(OPS))
def test_reference(op):
    # It runs the very definitions that the bounds surround, with no path that depends on a size.
    assert_conforms(wz.testing.check(op, "reference", small=True))
