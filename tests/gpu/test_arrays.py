"""DeviceArrays, Weights on a device, and calls that involve the host or two devices."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu import samples
from gpu.samples import normal, there

import wootz as wz
from wootz.dispatch.choice import BACKENDS
from wootz.dispatch.state import plans
from wootz.testing import assert_matches
from wootz.testing.cases.weights import coded

pytestmark = pytest.mark.usefixtures("device")
equal = np.testing.assert_array_equal


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int32", "bool"])
def test_views_are_numpys(device, dtype):
    x = (3 * normal((4, 6, 10))).astype(dtype)
    array = there(x)
    assert (array.shape, array.dtype, array.device, len(array)) == (x.shape, x.dtype, there(np.ones(1)).device, 4)
    for index in (np.s_[1], np.s_[1, 2, -3], np.s_[..., ::-3], np.s_[None, 1:3, :, 4], np.s_[2:2], ()):
        equal(wz.to_numpy(array[index]), x[index], strict=True)
    equal(wz.to_numpy(array[1:].reshape(-1, 5, 2).transpose(2, 0, 1)), x[1:].reshape(-1, 5, 2).transpose(2, 0, 1))
    equal(wz.to_numpy(there(x.T)), x.T)
    equal(wz.to_numpy(wz.zeros((3, 5), dtype, device)), np.zeros((3, 5), dtype), strict=True)


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda x: x[:, :2].reshape(8), ValueError, "copy"),
        (lambda x: x[[0, 1]], TypeError, "integers, slices"),
        (lambda x: x[True], TypeError, "integers, slices"),
        (lambda x: x[4], IndexError, "out of bounds"),
        (np.asarray, TypeError, "until wootz.to_numpy"),
        (pickle.dumps, TypeError, "cannot be copied or pickled"),
        (lambda x: wz.silu(x[1:], out=x[:3]), ValueError, "out needs to be x itself or to share no memory"),
        (lambda x: wz.linear(x, x, out=x), ValueError, "out needs to share no memory"),
        (lambda x: wz.add(x, normal((4, 4))), ValueError, "add: b needs to be on \\S+ like a, got an array on cpu"),
        (lambda x: wz.silu(x, out=normal((4, 4))), ValueError, "out needs to be on \\S+ like x"),
        (lambda x: wz.linear(x, wz.pack(normal((4, 4)))), ValueError, "weight needs to be on \\S+ like x"),
        (lambda x: wz.embedding(normal((4, 4)), there(np.array([1]))), ValueError, "ids needs to be on cpu"),
        (lambda x: wz.embedding(x, np.array([4])), ValueError, "ids needs values from 0 to 3"),
        (lambda x: wz.silu(x, backend="cpu"), wz.UnsupportedError, "cpu does not read data on"),
        (lambda x: wz.silu(there(np.ones(3))), wz.UnsupportedError, "^silu: \\w+ does not compute in float64$"),
        (lambda x: wz.zeros(1, "float32", samples.DEVICE + ":99"), wz.UnsupportedError, "there is no \\w+:99"),
        (lambda x: wz.zeros(2**45, "float32", x.device), wz.BackendError, "an array needs 134,217,728 MiB"),
        (lambda x: there(np.array([None])), TypeError, "needs to hold numbers"),
    ],
)
def test_misuse_gets_a_clear_error_and_writes_nothing(misuse, error, text):
    x = there(normal((4, 4)))
    with pytest.raises(error, match=text):
        misuse(x)
    equal(wz.to_numpy(x), normal((4, 4)))


def test_column_slices_share_nothing():
    x = there(values := normal((3, 16)))
    right = x[:, 8:]
    assert wz.silu(x[:, :8], out=right) is right
    assert_matches("silu", right, values[:, :8])


def test_the_named_backend_copies_host_arrays_there_and_back(device):
    x, residual, weight = normal((3, 32)), normal((32, 3), seed=1).T, wz.quantize(normal((5, 32)), "q8_0")
    before = residual.copy()
    pair = wz.add_rms_norm(x, residual, sum_out=residual, backend=device)
    assert (type(pair[0]), pair[1] is residual) == (np.ndarray, True)
    assert_matches("add_rms_norm", pair, x, before)
    assert_matches("linear", wz.linear(x, weight, backend=device), x, weight)
    equal(wz.mul(x, 2.0, backend=device), 2 * x)
    caches = np.ones((2, 2, 2, 1, 32), np.float32)
    wz.write_kv(x[:1, None], x[1:2, None], *caches, [2], backend=device)
    equal(caches[:, 1, :, 0], [[x[0], np.ones(32)], [x[1], np.ones(32)]])
    assert wz.explain("silu", x) == wz.Choice("cpu", {})
    assert wz.explain("silu", there(x)) == wz.Choice(device, {})


def test_copy_crosses_between_host_and_device(device):
    x, array, back = normal((3, 8)), wz.zeros((3, 16), "float16", device), np.zeros((8, 3), np.float32).T
    wz.copy(x, out=array[:, ::2])
    assert wz.copy(array[:, ::2], out=back) is back
    equal(back, x.astype(np.float16))
    equal(wz.to_numpy(wz.copy(np.arange(5), out=wz.zeros(5, "int32", device))), np.arange(5))


def test_settings_may_stay_on_the_host():
    table, ids = normal((9, 8)), np.arange(3000)[::-2] % 9  # more than one launch's arguments hold
    equal(wz.to_numpy(wz.embedding(there(wz.pack(table)), ids)), table[ids])
    equal(wz.to_numpy(wz.embedding(there(table), [[3], [0]])), table[[[3], [0]]])


@pytest.mark.parametrize("format", ["Q4_1", "Q5_K", "Q6_K", "Q8_0", "gptq", "awq", "float16"])
def test_a_weight_keeps_its_values(device, format):
    dense = wz.pack(normal((16, 251), "float16"))
    weight = dense if format == "float16" else coded(format, (16, 256)).make(np.random.default_rng(0))
    moved = there(weight)
    assert (moved.device, moved.format, moved.shape) == (there(np.ones(1)).device, weight.format, weight.shape)
    assert there(moved) is moved
    for other in (moved, wz.to_device(moved, "cpu"), pickle.loads(pickle.dumps(moved))):
        equal(wz.dequantize(other), wz.dequantize(weight))


def test_a_registered_backend_on_the_device(device):
    known, x = dict(BACKENDS), normal((2, 8))
    try:
        wz.register_backend("mine", {"silu": lambda x: wz.mul(x, 2.0)}, device=device)
        assert wz.explain("silu", x).backend == "cpu"
        with wz.capture() as graph:
            result = wz.add(wz.silu(there_x := wz.add(wz.zeros((2, 8), "float32", device), 3.0)), there_x)
        graph.replay()
        equal(wz.to_numpy(result), np.full((2, 8), 9))
        equal(wz.silu(x, backend="mine"), 2 * x)
    finally:
        BACKENDS.clear()
        BACKENDS.update(known)
        plans.clear()


def test_threads_share_plans():
    def work(number):
        x = there(np.full((2, 8), number, np.float32))
        return [wz.to_numpy(wz.add(x, float(step)))[0, 0] for step in range(30)]

    with ThreadPoolExecutor(4) as pool:
        equal(list(pool.map(work, range(0, 400, 100))), np.arange(0, 400, 100)[:, None] + np.arange(30))
