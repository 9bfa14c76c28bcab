"""Checking a kernel of one's own: `pytest examples/test_own_kernel.py`."""

import numpy as np

import wootz as wz


def rms_norm(x, weight=None, *, eps=1e-6):
    """The checker counts the cases that need other keywords as declined."""
    wide = x.astype(np.float32)
    y = wide / np.sqrt(np.mean(wide * wide, -1, keepdims=True) + np.float32(eps))
    return (y if weight is None else y * weight.astype(np.float32)).astype(x.dtype)


def test_on_the_checkers_cases():
    report = wz.testing.check("rms_norm", rms_norm, small=True)
    assert report.passed, report


def test_on_an_input_of_ones_own():
    x = np.linspace(-300, 300, 4096).astype(np.float16)
    wz.testing.assert_matches("rms_norm", rms_norm(x, eps=1e-5), x, eps=1e-5)
