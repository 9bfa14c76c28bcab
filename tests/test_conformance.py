"""Our backends against the checker's case tables."""

import pytest

import wootz as wz
from wootz.core.op import OPS
from wootz.dispatch.choice import CPU


def assert_conforms(report):
    assert report.passed, report
    assert report.counts["passed"] == len(report.results), report


@pytest.mark.parametrize("op", sorted(CPU.ops))
def test_cpu(op):
    assert_conforms(wz.testing.check(op, "cpu"))


@pytest.mark.parametrize("op", sorted(OPS))
def test_reference(op):
    # This tests how the backend rounds and writes, which no size changes. The bounds surround its own definitions, so
    # those are held to torch in ops/test_reference.py.
    assert_conforms(wz.testing.check(op, "reference", small=True))
