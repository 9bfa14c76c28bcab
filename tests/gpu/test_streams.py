"""On CUDA: other libraries' arrays, the caller's stream, and graphs, ours and theirs."""

import gc
import weakref

import numpy as np
import pytest
from gpu.samples import Foreign, normal, there

import wootz as wz
from wootz.core.device import open_device
from wootz.testing import assert_matches

pytestmark = pytest.mark.usefixtures("is_emulated")
equal = np.testing.assert_array_equal


def fill_late(address, size, stream):
    """After a delay, fill an array with one positive value. None of this goes through wootz's choice of stream."""
    from wootz.backends.cuda.driver import checked, cu

    device = open_device("cuda")
    ballast = device._pool.allocate(device.traits.processors << 23)
    with device:
        for _ in range(20):
            checked(cu.cuMemsetD8Async(ballast.address, 0, ballast.size, stream))
        checked(cu.cuMemsetD8Async(address, 0x40, size, stream))
    return ballast


def finish(*streams):
    from wootz.backends.cuda.driver import checked, cu

    with open_device("cuda"):
        for stream in streams:
            checked(cu.cuStreamSynchronize(stream))


def test_results_are_of_the_first_arrays_kind(library):
    x, weight = normal((3, 32), "float16"), wz.quantize(normal((5, 32)), "q4_0")
    theirs = library.put(x)
    result = wz.linear(theirs, there(weight))
    assert isinstance(result, library.kind)
    assert_matches("linear", library.get(result), x, weight)
    assert isinstance(wz.add(there(x), theirs), wz.DeviceArray)
    assert isinstance(wz.embedding(there(weight), library.put(np.array([1]))), library.kind)
    assert wz.to_device(theirs, "cuda")._address == library.address(theirs)
    assert wz.mul(theirs, 2.0, out=theirs) is theirs
    equal(wz.to_numpy(theirs), 2 * x)


@pytest.mark.parametrize("how", ["their array", "our array", "our graph"])
def test_work_goes_on_the_callers_stream(library, how):
    theirs = library.put(np.zeros((4, 64), np.float32))
    x = theirs if how == "their array" else wz.to_device(theirs, "cuda")
    with wz.capture() as graph:  # which also loads the kernel, so that the delay outlasts the call
        out = wz.rms_norm(x)
    wz.synchronize()
    with library.side_stream() as stream:
        _ballast = fill_late(library.address(theirs), 4 * 64 * 4, stream)
        graph.replay() if how == "our graph" else (out := wz.rms_norm(x))
    finish(0, stream)
    np.testing.assert_allclose(wz.to_numpy(out), 1, rtol=1e-6)


def test_dlpack_orders_the_consumers_stream(library):
    x = wz.zeros((4, 64), "float32", "cuda")
    _ballast = fill_late(x._address, x.nbytes, 0)
    with library.side_stream() as stream:
        x.__dlpack__(stream=stream)
        assert wz.to_numpy(x).min() > 3


def test_memory_outlasts_its_use_on_another_stream(library):
    x = there(normal((4, 64)))
    with library.side_stream() as stream:
        out = wz.silu(x)
    del x
    finish(0, stream)
    assert_matches("silu", out, normal((4, 64)))


@pytest.mark.parametrize("library", ["torch"], indirect=True)
@pytest.mark.parametrize("how", ["their array", "our view", "our graph"])
def test_torch_keeps_a_tensors_memory_for_work_on_another_stream(library, how):
    values, out = normal((4, 64)), wz.zeros((4, 64), "float32", "cuda")
    x = library.put(values)
    x = wz.to_device(x, "cuda")[:] if how == "our view" else x
    with wz.capture() as graph:
        wz.silu(x, out=out)
    wz.synchronize()
    with library.side_stream() as stream:
        _ballast = fill_late(out._address, out.nbytes, stream)
        graph.replay() if how == "our graph" else wz.silu(x, out=out)
    del x, graph
    gc.collect()
    _successor = library.put(np.zeros_like(values))
    finish(0, stream)
    assert_matches("silu", out, values)


@pytest.mark.parametrize("how", ["a call", "a graph", "a copy"])
def test_another_stream_waits_for_our_allocation_and_its_zeros(library, how):
    wz.add(ones := there(np.ones((4, 67), np.float32)), ones)  # loads the kernel, so that the delay outlasts the call
    spare = wz.zeros(1, "float32", "cuda")
    _ballast = fill_late(spare._address, spare.nbytes, 0)
    x = wz.zeros((4, 67), "float32", "cuda")
    with wz.capture() as graph:
        wz.add(x, ones, out=x)
    with library.side_stream() as stream:
        {
            "a call": lambda: wz.add(x, ones, out=x),
            "a graph": graph.replay,
            "a copy": lambda: wz.copy(wz.to_numpy(ones), out=x),
        }[how]()
    finish(stream, 0)
    equal(wz.to_numpy(x), 1)


@pytest.mark.parametrize("library", ["torch"], indirect=True)
def test_ops_inside_torchs_own_capture(library):
    x, weight = library.put(np.zeros((40, 128), np.float32)), normal((128, 128), seed=1)
    theirs, inner_out = library.put(weight), library.put(np.zeros(128, np.float32))
    with wz.capture() as inner:
        wz.add(wz.embedding(x, 0), 1.0, out=inner_out)

    def work():
        inner.replay()
        return wz.embedding(wz.linear(wz.mul(x, 2.0), theirs), [5, 1])

    result, replay = library.capture(work)
    for seed in (2, 3):
        wz.copy(values := normal((40, 128), seed=seed), out=x)
        replay()
        assert_matches("linear", library.get(result), 2 * values[[5, 1]], weight)
        equal(library.get(inner_out), values[0] + 1)


def test_an_array_from_dlpack_is_held_until_its_work_is_done(emulator):
    own = there(normal((4, 64)))
    lent = wz.to_device(Foreign(own), "cuda")
    watched = weakref.ref(lent._owner)
    wz.silu(lent)
    del lent
    assert watched() is not None
    wz.synchronize()
    assert watched() is None


def test_no_op_waits_or_copies_to_the_host(emulator):
    x, weight = there(normal((16, 128))), there(wz.pack(normal((128, 128))))
    q, caches = x.reshape(16, 2, 64), wz.zeros((2, 4, 16, 1, 64), "float32", "cuda")
    tables = [there(table) for table in wz.rope_tables(64, 16)]
    wz.synchronize()
    before = emulator.count("waits"), emulator.count("bytes to the host")
    wz.write_kv(q[:, :1], q[:, 1:], caches[0], caches[1], range(16))
    wz.paged_attention(wz.rope(q, *tables, np.arange(16)), caches[0], caches[1], [[0]], [16], [16])
    wz.sample(wz.softmax(wz.linear(wz.rms_norm(wz.mul(x, 2.0)), weight)), top_k=5, temperature=0.5)
    wz.zeros(100, "float32", "cuda")
    gc.collect()
    assert (emulator.count("waits"), emulator.count("bytes to the host")) == before


def test_an_eager_call_makes_at_most_four_driver_calls(emulator):
    x, weight = there(normal((1, 128), "float16")), there(wz.quantize(normal((128, 128)), "q4_0"))
    cache = there(normal((1, 300, 1, 64), "float16"))
    calls = [
        lambda: wz.rms_norm(x),
        lambda: wz.add_rms_norm(x, x, x[0]),
        lambda: wz.mul(x, 2.0),
        lambda: wz.linear(x, weight),
        lambda: wz.attention(x.reshape(1, 1, 2, 64), cache, cache),
        lambda: wz.sample(x, top_k=5, seed=1),
    ]
    for call in calls:
        call()
        before = emulator.count("driver calls")
        call()
        assert 0 < emulator.count("driver calls") - before <= 4


def test_a_replay_is_one_graph_launch(emulator):
    x = there(normal((2, 8)))
    with wz.capture() as graph:
        for _ in range(20):
            wz.silu(x, out=x)
    before = emulator.count("launches"), emulator.count("graph launches"), emulator.count("waits")
    graph.replay()
    after = emulator.count("launches"), emulator.count("graph launches"), emulator.count("waits")
    assert np.subtract(after, before).tolist() == [0, 1, 0]
