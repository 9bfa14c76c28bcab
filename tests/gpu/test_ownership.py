"""Copies, versions and moved memory on a GPU."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wootz as wz

pytestmark = pytest.mark.slow
X = np.arange(1, 65, dtype=np.float32).reshape(2, 32)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_weights_copy_stays_on_its_device(device, duplicate):
    weight = wz.to_device(wz.quantize(X, "q8_0"), device)
    twin = duplicate(weight)
    assert twin.device == weight.device
    assert_array_equal(wz.dequantize(twin), wz.dequantize(weight))


def test_a_result_is_zeros_until_a_replay(device):
    x = wz.to_device(X, device)
    wz.mul(x, 2.0)  # leaves freed memory that is not zeros
    with wz.capture():
        y = wz.mul(x, 2.0)
    assert not wz.to_numpy(y).any()


def test_a_librarys_result_is_zeros_until_a_replay(library):
    x = library.put(X)
    with wz.capture() as graph:
        y = wz.mul(x, 2.0)
    assert not library.get(y).any()
    graph.replay()
    assert_array_equal(library.get(y), 2 * X)


@pytest.mark.parametrize("library", ["torch"], indirect=True)
def test_torchs_rules_hold_on_cuda(library):
    x = library.put(X)
    with wz.capture() as graph:
        wz.mul(x, 2.0, out=x)
    graph.replay()
    wz.mul(x, 2.0, out=x)
    assert x._version == 2
    wz.synchronize()
    x.set_(library.put(X))
    with pytest.raises(RuntimeError, match="has moved"):
        graph.replay()
