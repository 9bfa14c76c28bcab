"""`copy`, `deepcopy` and `pickle` of each public object give one that stands alone, or a TypeError."""

import copy
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.core.dtypes import float32

X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(2, 32)
WAYS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
each_way = pytest.mark.parametrize("duplicate", WAYS.values(), ids=WAYS)


def graph():
    with wz.capture() as captured:
        wz.silu(X)
    return captured


def error_text(error):
    return type(error), error.args


def result():
    return wz.testing.Result("widths/7", "passed", elements=3)


# How to make one of each class, and what its copy has to agree in.
COPIED = {
    wz.BackendError: (lambda: wz.BackendError("why"), error_text),
    wz.BackendInfo: (lambda: wz.BackendInfo("cpu", True, None, ("silu",)), repr),
    wz.Choice: (lambda: wz.explain("silu", X.astype(float)), repr),
    wz.FallbackWarning: (lambda: wz.FallbackWarning("why"), error_text),
    wz.UnsupportedError: (lambda: wz.UnsupportedError("why"), error_text),
    wz.Weight: (lambda: wz.quantize(X, "q4_0"), lambda weight: (repr(weight), wz.dequantize(weight).tolist())),
    wz.testing.Report: (lambda: wz.testing.Report("silu", "cpu", (result(),)), wz.testing.Report.as_dict),
    wz.testing.Result: (result, repr),
}
REFUSED = {wz.DeviceArray: lambda: wz.DeviceArray(None, 4096, (2,), (4,), float32, None), wz.Graph: graph}


def test_every_public_class_is_decided():
    public = (getattr(package, name) for package in (wz, wz.testing, wz.torch) for name in package.__all__)
    assert {value for value in public if isinstance(value, type)} == COPIED.keys() | REFUSED.keys()


@each_way
@pytest.mark.parametrize("kind", COPIED)
def test_a_copy_outlives_its_original(kind, duplicate):
    make, contents = COPIED[kind]
    original = make()
    expected, twin = contents(original), duplicate(original)
    assert type(twin) is kind
    assert twin is not original
    del original
    assert contents(twin) == expected


@each_way
@pytest.mark.parametrize("kind", REFUSED)
def test_what_holds_addresses_refuses(kind, duplicate):
    with pytest.raises(TypeError, match=f"{kind.__name__}.* cannot be copied or pickled"):
        duplicate(REFUSED[kind]())


@each_way
def test_a_weights_copy_has_live_memory(duplicate):
    table = np.tile(X, (2048, 1))  # large enough that freed memory goes back to the system
    twin = duplicate(wz.pack(table))
    gc.collect(0)
    assert_array_equal(wz.embedding(twin, [0, 4095]), X)
