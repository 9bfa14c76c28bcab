"""The choice of a backend, and the kinds of arrays that come and go."""

import threading
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import wootz as wz
from wootz.core.op import OPS
from wootz.dispatch import choice, state

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(3, 8)


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(choice.BACKENDS)
    choice._warned.clear()
    state.plans.clear()
    yield
    choice.BACKENDS.clear()
    choice.BACKENDS.update(before)
    state.plans.clear()


@pytest.fixture
def calls():
    """Registers a backend that has only a norm, without an axis, and lists the calls that reach it."""
    seen = []

    def norm(x, weight=None, *, eps=1e-6):
        seen.append(eps)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * (1 if weight is None else weight)

    wz.register_backend("norm-only", {"rms_norm": norm})
    return seen


def test_backends_lists_the_default_chain(calls):
    listed = [(info.name, set(info.ops)) for info in wz.backends()]
    assert listed == [
        ("norm-only", {"rms_norm"}),
        *((name, OPS.keys() - choice.BACKENDS[name].gaps.keys()) for name in ("cpu", "cuda", "webgpu", "reference")),
    ]
    assert all(info.available == (info.reason is None) for info in wz.backends())
    assert {info.name for info in wz.backends() if info.available} >= {"norm-only", "cpu", "reference"}


def test_a_partial_backend_runs_its_op_and_leaves_the_rest(calls):
    assert_allclose(wz.rms_norm(X, eps=0.5), wz.rms_norm(X, eps=0.5, backend="reference"), rtol=1e-6)
    assert wz.explain("silu", X) == wz.Choice("cpu", {"norm-only": "does not implement silu"})
    assert wz.explain(wz.rms_norm, X) == wz.Choice("norm-only", {})
    assert calls == [0.5]


def test_a_fallback_warns_once_per_op_and_reason(calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (X, X, X[:2]):
            wz.rms_norm(x, axis=0)
            assert wz.silu(x.astype(np.float64)).dtype == np.float64
    assert [str(warning.message) for warning in caught] == [
        "rms_norm: runs on cpu, because norm-only does not take axis",
        "silu: runs on reference, because cpu does not compute in float64",
    ]
    assert {(warning.category, warning.filename) for warning in caught} == {(wz.FallbackWarning, __file__)}
    assert calls == []


def test_one_name_is_strict_and_a_list_is_a_chain(calls):
    with pytest.raises(wz.UnsupportedError, match="silu: norm-only does not implement silu"):
        wz.silu(X, backend="norm-only")
    with wz.use_backend("norm-only"), pytest.raises(wz.UnsupportedError, match="does not take axis"):
        wz.rms_norm(X, axis=0)
    with wz.use_backend(["tpu", "norm-only", "reference"]):
        assert wz.explain("silu", X).backend == "reference"
        assert wz.explain("silu", X, backend="cpu").backend == "cpu"
    with pytest.raises(wz.UnsupportedError, match="tpu is not a backend here"), wz.use_backend("tpu"):
        pass


def test_use_backend_holds_for_its_thread_and_block():
    elsewhere = []
    with wz.use_backend("reference"):
        thread = threading.Thread(target=lambda: elsewhere.append(wz.explain("silu", X).backend))
        thread.start()
        thread.join()
        assert wz.explain("silu", X).backend == "reference"
    assert elsewhere == [wz.explain("silu", X).backend] == ["cpu"]


def test_the_environment_sets_the_defaults(run_python):
    script = "import numpy, wootz as wz; print(wz.explain('silu', numpy.ones(2, 'f')).backend, wz.get_num_threads())"
    assert run_python(script, WOOTZ_BACKEND="reference", WOOTZ_NUM_THREADS=7) == "reference 7"


@pytest.mark.parametrize(("kernel", "text"), [(lambda x: 1 / 0, "ZeroDivisionError"), (lambda x: x[0], "needs shape")])
def test_a_failure_is_an_error_and_not_a_fallback(kernel, text):
    wz.register_backend("broken", {"silu": kernel})
    with pytest.raises(wz.BackendError, match=f"silu: broken failed: .*{text}"):
        wz.silu(X)


def test_a_kernel_gets_numbers_as_numbers_and_indices_as_arrays():
    seen = []
    kernels = {"mul": lambda a, b: seen.append(b) or a, "rope": lambda x, cos, sin, at: seen.append(at) or x}
    wz.register_backend("spy", kernels)
    wz.rope(wz.mul(X, 2.0), X[:, :4], X[:, :4], 1)
    assert list(map(type, seen)) == [float, np.ndarray]


def test_a_kernel_gets_the_ops_defaults_and_not_its_own():
    def sample(logits, *, temperature=0.7, top_p, seed):
        return np.full(len(logits), int(10 * temperature + top_p))

    wz.register_backend("mine", {"sample": sample})
    assert wz.sample(X, backend="mine", seed=None, temperature=1.0).tolist() == [11] * 3


def test_a_result_is_never_rounded_twice():
    def add(a, b, *, out):
        np.add(a, b, out=out, dtype=np.float32)

    a, out = np.array([2048], np.float16), np.zeros(1, np.float32)
    wz.register_backend("returning", {"add": lambda a, b: a + b})
    assert wz.explain("add", a, 1.0, out=out).declined == {"returning": "does not take out"}
    wz.register_backend("writing", {"add": add})
    assert wz.add(a, 1.0, out=out, backend="writing") == 2049


def test_zeros_that_the_system_refuses():
    with pytest.raises(MemoryError, match="zeros: shape"):
        wz.zeros(2**70, "float32")


def test_a_backend_of_torch_functions():
    wz.register_backend("torch", {"gelu": torch.nn.functional.gelu, "silu": torch.nn.SiLU()}, arrays="torch")
    assert_array_equal(wz.silu(X, backend="torch"), torch.nn.functional.silu(torch.from_numpy(X)))


@pytest.mark.parametrize(("name", "kernels"), [("cpu", {}), ("mine", {"unheard_of": abs})])
def test_bad_registrations(name, kernels):
    with pytest.raises(ValueError, match="register_backend: "):
        wz.register_backend(name, kernels)


def test_a_graph_may_mix_backends(calls):
    x = X.copy()
    with wz.capture() as graph:
        y = wz.silu(wz.rms_norm(wz.add(x, 1.0)))
    x *= 3
    graph.replay()
    assert len(calls) == 1
    assert_array_equal(y, wz.silu(wz.rms_norm(x + 1)))


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_the_result_is_of_the_first_arrays_kind(name):
    tensor, array = torch.from_numpy(X).to(getattr(torch, name), copy=True), X.astype(name)
    result = wz.rms_norm(tensor, array[0])
    assert result.dtype == tensor.dtype
    assert_array_equal(wz.to_numpy(result), wz.rms_norm(array, tensor[0]), strict=True)
    assert wz.mul(tensor.T, 2.0, out=tensor.T).data_ptr() == tensor.data_ptr()
    assert_array_equal(wz.to_numpy(tensor), array + array)


@pytest.mark.parametrize(("kind", "dtype"), [(torch.float32, np.float32), (torch.bfloat16, ml_dtypes.bfloat16)])
def test_anything_with_dlpack_is_read_without_a_copy(kind, dtype):
    tensor = torch.from_numpy(X).to(kind).T[1:]

    class Foreign:
        __dlpack__, __dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    assert wz.to_numpy(Foreign()).ctypes.data == tensor.data_ptr()
    assert_array_equal(wz.copy(Foreign()), X.astype(dtype).T[1:], strict=True)


def with_integers(n):
    """Calls with every option that takes an integer, on sizes where sums and products of them pass 8 bits."""
    x = np.random.default_rng(0).standard_normal((1, 300, 2, 8), np.float32)
    logits, table, scaling = x.reshape(2, -1), x[0, :, 0], {"rope_type": "yarn", "factor": n(100)}
    numbers = {"window": n(127), "scale": n(2), "softcap": n(100)}
    caches = np.zeros((2, 2, 150, 2, 8), np.float32)
    wz.write_kv(x[0, :2], x[0, :2], *caches, [n(127), n(100)])
    return [
        caches,
        wz.rms_norm(table, table[:, 0], axis=n(0), eps=n(100), weight_offset=n(127)),
        *wz.add_rms_norm(table, table, axis=n(1)),
        wz.softmax(x, axis=n(1)),
        wz.log_softmax(x, axis=n(1)),
        wz.attention(x, x, x, causal=True, kv_lens=[n(127)], **numbers),
        wz.paged_attention(x[0, :127], x, x, [[n(0)]], [n(127)], [n(127)], **numbers),
        wz.sample(logits, top_k=n(127), seed=n(127), step=n(127), temperature=n(2), history=[n(127)]),
        wz.embedding(table, [n(127)]),
        wz.rope(x, table[:, :4], table[:, 4:], n(127)),
        *wz.rope_tables(n(126), n(127), theta=n(100), scaling=scaling | {"original_max_position_embeddings": n(127)}),
        wz.add(x, n(127)),
        wz.mul(x, n(127)),
        wz.softcap(x, n(127)),
        wz.zeros((n(127), n(127)), "float32"),
        wz.dequantize(wz.Weight.from_gguf(bytes(127 * 3 * 34), "Q8_0", (n(127), n(96)))),
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.int16, np.uint64])
def test_numpy_integers_count_as_python_integers(kind):
    with wz.use_backend("reference"):  # every backend gets the same checked options
        for result, expected in zip(with_integers(kind), with_integers(int), strict=True):
            assert_array_equal(result, expected, strict=True)
    calls = [plan.call for plan in state.plans.values()]
    assert not [value for call in calls for value in call.options.values() if isinstance(value, np.generic)]


def test_only_the_cpu_is_a_device():
    zeros = wz.zeros((2, 3), "bfloat16")
    assert_array_equal(zeros, np.zeros((2, 3), ml_dtypes.bfloat16), strict=True)
    assert wz.to_device(zeros, "cpu") is zeros
    with pytest.raises(wz.UnsupportedError, match="no backend runs on device 'tpu'"):
        wz.to_device(zeros, "tpu")


def test_importing_loads_nothing_heavy(run_python):
    script = "import sys, wootz; print({'numba', 'llvmlite', 'torch', 'tokenizers', 'wootz.llm'} & set(sys.modules))"
    assert run_python(script) == "set()"
