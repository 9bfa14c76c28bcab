"""Capture and replay, on each backend."""

import gc
import importlib.util
import mmap
import sys
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import wootz as wz


@pytest.fixture(autouse=True, params=["cpu", "reference"])
def backend(request):
    with wz.use_backend(request.param):
        yield


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def nan_rows(array):
    flat = np.isnan(array).reshape(len(array), -1)
    assert (flat.any(1) == flat.all(1)).all()
    return np.flatnonzero(flat.all(1)).tolist()


def test_a_capture_runs_nothing_and_a_replay_reads_afresh():
    table, ids, out = wz.pack(normal(50, 40)), np.array([1, 2]), np.zeros((2, 50), np.float32)

    def model(out=None):
        return wz.linear(wz.rms_norm(wz.embedding(table, ids)), table, out=out)

    with wz.capture() as graph:
        assert model(out) is out
    assert not out.any()
    for ids[:] in ([3, 4], [49, 0]):
        graph.replay()
        assert_array_equal(out, model())


def test_lists_are_frozen_and_checked_at_once():
    table, ids = normal(5, 3), [1, 2]
    with wz.capture() as graph:
        rows = wz.embedding(table, ids)
        with pytest.raises(ValueError, match="ids needs values from 0 to 4"):
            wz.embedding(table, [5])
    ids[0] = 0
    graph.replay()
    assert_array_equal(rows, table[1:3])


def test_a_graph_keeps_its_arrays_alive():
    x, weight = normal(4, 64), wz.quantize(normal(9, 64), "q4_0")
    expected, memory = wz.linear(x, weight), [weakref.ref(x), weakref.ref(weight._data)]
    with wz.capture() as graph:
        y = wz.linear(x, weight)
    del x, weight
    gc.collect()
    assert all(reference() is not None for reference in memory)
    graph.replay()
    assert_array_equal(y, expected)


def test_a_result_is_zeros_until_a_replay():
    for x in (normal(3, 8), normal(300, 800), torch.ones(3, 8)):
        for _ in range(3):
            wz.add(x, 7.0)  # leaves freed memory that is not zeros
            with wz.capture():
                assert not wz.add(x, 7.0).any()


MOVES = {
    "share_memory_": lambda x: x.share_memory_(),
    "resize_": lambda x: x.resize_(1 << 20),
    "set_": lambda x: x.set_(torch.ones(8)),
    "data": lambda x: setattr(x, "data", torch.ones(8)),
    "freed storage": lambda x: x.untyped_storage().resize_(0),
    "smaller storage": lambda x: x.untyped_storage().resize_(0).resize_(28),
    "lazy clone": lambda x: x._lazy_clone(),  # a write would reach the clone
    "swap": lambda x: torch.utils.swap_tensors(x, torch.ones(8)),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("name", ["a", "out"])
def test_a_replay_refuses_a_tensor_that_has_moved(move, name):
    tensors, first = {"a": torch.ones(8), "out": torch.zeros(8)}, np.zeros(8, np.float32)
    with wz.capture() as graph:
        wz.add(first, 1.0, out=first)
        wz.mul(tensors["a"], 2.0, out=tensors["out"])
    _alive = move(tensors[name])
    with pytest.raises(RuntimeError, match=f"the memory of mul's {name} has moved"):
        graph.replay()
    assert not first.any()


class Exporter:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("view_of", [lambda x: x[2:], lambda x: x.numpy()[2:], Exporter, wz.silu])
def test_a_move_is_noticed_through_views_and_in_results(view_of):
    x = torch.ones(8)
    with wz.capture() as graph:
        wz.mul(view := view_of(x), 2.0)
    graph.replay()
    (view if view_of is wz.silu else x).share_memory_()
    with pytest.raises(RuntimeError, match="has moved"):
        graph.replay()


def test_a_tensor_may_change_its_shape_and_contents():
    x = torch.ones(2, 4)
    with wz.capture() as graph:
        y = wz.mul(x, 2.0)
    x.t_().unsqueeze_(0).fill_(3)
    graph.replay()
    assert torch.equal(y, torch.full((2, 4), 6.0))


@pytest.mark.parametrize("view_of", [lambda x: x, lambda x: x[2:], lambda x: np.asarray(memoryview(x))])
def test_numpy_cannot_resize_a_graphs_array(view_of):
    x = np.ones(8, np.float32)
    with wz.capture() as graph:
        y = wz.mul(view_of(x), 2.0)
    with pytest.raises(ValueError, match="cannot resize"):
        x.resize(1 << 20, refcheck=False)
    graph.replay()
    assert (y == 2).all()
    del graph
    x.resize(1 << 20, refcheck=False)


@pytest.mark.parametrize(
    ("make", "free"), [(bytearray, bytearray.clear), (lambda n: mmap.mmap(-1, n), mmap.mmap.close)]
)
def test_a_replay_refuses_a_buffer_that_is_gone(make, free):
    buffer = make(32)
    with wz.capture() as graph:
        wz.mul(np.ndarray(8, np.float32, buffer), 2.0)
    graph.replay()
    free(buffer)
    with pytest.raises(RuntimeError, match="the memory of mul's a has moved"):
        graph.replay()


def test_replayed_sampling_follows_its_step():
    logits, step = normal(1000), np.array(0)
    with wz.capture() as graph:
        token, fresh = wz.sample(logits, seed=7, step=step), wz.sample(logits)
    draws, unseeded = [], set()
    for step[...] in range(20):
        graph.replay()
        draws.append(int(token))
        unseeded.add(int(fresh))
    assert draws == [int(wz.sample(logits, seed=7, step=n)) for n in range(20)]
    assert len(set(draws)) > 10 < len(unseeded)


def test_one_graph_serves_a_growing_context():
    q, caches, table, length = normal(1, 4, 64), normal(2, 10, 64, 2, 64), np.arange(10)[None], np.array([0])
    with wz.capture() as graph:
        out = wz.paged_attention(q, *caches, table, length)
    for length[0] in (1, 65, 640, 0):
        graph.replay()
        assert_array_equal(out, wz.paged_attention(q, *caches, table, length))


@pytest.mark.parametrize("wrong", [-2, 12, 2**62, -(2**63)])
def test_an_index_out_of_range_in_a_replay_spoils_only_its_row(wrong):
    indices, table, x = np.array([1, 0, 2]), normal(12, 8), normal(3, 2, 16)
    caches = np.zeros((2, 3, 4, 2, 16), np.float32)
    with wz.capture() as graph:
        results = [
            wz.embedding(table, indices),
            wz.embedding(wz.pack(table), indices),
            wz.rope(x, table, table, indices),
        ]
        results.append(wz.attention(x[:, None], normal(3, 5, 2, 16), normal(3, 5, 2, 16), kv_lens=indices))
        wz.write_kv(x, x, *caches, indices)
    indices[1] = wrong
    graph.replay()
    assert [nan_rows(result) for result in results] == [[1]] * 4
    assert np.flatnonzero(caches[0].reshape(12, -1).any(1)).tolist() == [1, 2]


@pytest.mark.parametrize("queries", [1, 8])
def test_bad_pages_and_lengths_in_a_replay(queries):
    table, kv_lens, q_lens = np.array([[0, 1], [2, 3]]), np.array([20, 20]), np.array([queries] * 2)
    with wz.capture() as graph:
        out = wz.paged_attention(normal(2 * queries, 2, 8), *normal(2, 4, 16, 1, 8), table, kv_lens, q_lens)
    first, everything = list(range(queries)), list(range(2 * queries))
    for array, index, wrong, spoiled in [
        (table, (0, 0), 4, first),
        (table, (0, 1), -1, first[-4:]),  # the queries that see keys 16 to 19
        (kv_lens, 0, 33, first),
        (q_lens, 0, queries + 1, everything),
        (q_lens, 1, -1, everything),
    ]:
        right, array[index] = array[index], wrong
        graph.replay()
        assert nan_rows(out) == spoiled
        array[index] = right


def test_an_output_cannot_be_packed_before_it_is_filled():
    x = np.ones((4, 32), np.float32)
    with wz.capture():
        tripled = wz.mul(x, 3.0)
        assert wz.pack(x).shape == (4, 32)
        for make in (wz.pack, lambda matrix: wz.quantize(matrix[1:], "q8_0")):
            with pytest.raises(ValueError, match="weight needs its values now"):
                make(tripled)
        with pytest.raises(ValueError, match="scales needs its values now"):
            wz.Weight.from_gptq(np.zeros((16, 32), np.int32), tripled)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("mlx"), reason="needs mlx")
def test_mlx_in_a_capture_and_as_on_a_mac(run_python):
    script = """
import mlx.core as mx, numpy as np, wootz as wz
from wootz.core import dlpack
x, out = mx.arange(8.0).reshape(2, 4), np.zeros((2, 4), np.float32)
with wz.capture() as graph:
    try:
        tripled = wz.mul(x, 3.0)
    except TypeError as error:
        assert "a capture needs an out" in str(error)
        tripled = wz.mul(x, 3.0, out=out)
graph.replay()
dlpack.is_on_metal, dlpack.to_numpy = lambda array: True, None
print(tripled[1, 3].item(), [wz.argmax(x.astype(dtype).T).tolist() for dtype in (mx.float16, mx.bfloat16)])
"""
    assert run_python(script) == "21.0 [[1, 1, 1, 1], [1, 1, 1, 1]]"


def test_what_a_capture_refuses():
    x = normal(3)
    with wz.capture() as graph:
        for call in (lambda: wz.to_numpy(x), lambda: wz.to_device(x, "cpu"), wz.capture().__enter__, graph.replay):
            with pytest.raises(RuntimeError, match="not allowed inside capture"):
                call()
    graph.replay()
    with pytest.raises(TypeError), wz.capture() as broken:
        wz.silu("x")
    with pytest.raises(RuntimeError, match="ended without an error"):
        broken.replay()


def test_a_replay_on_the_cpu_runs_no_python_per_op():
    def python_calls(ops):
        x, events = np.zeros(8, np.float32), []
        with wz.capture() as graph:
            for _ in range(ops):
                wz.add(x, 1.0, out=x, backend="cpu")
                wz.add(wz.zeros(1 << 16, "float32")[:8], 1.0, backend="cpu")  # nor per array, if it is NumPy's
        graph.replay()
        sys.setprofile(lambda *event: events.append(event))
        graph.replay()
        sys.setprofile(None)
        assert x[0] == 2 * ops
        return len(events)

    assert python_calls(300) == python_calls(1)
