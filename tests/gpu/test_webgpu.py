"""What only WebGPU has: adapters, their limits, and their loose floats."""

import gc
import sys

import numpy as np
import pytest
from gpu.samples import IDS, assert_right, normal, run, there

import wootz as wz
from wootz.cli import main
from wootz.dispatch.state import plans
from wootz.testing import assert_matches
from wootz.testing.cases.weights import coded

pytestmark = pytest.mark.usefixtures("webgpu")
equal = np.testing.assert_array_equal


@pytest.fixture
def limit(webgpu, monkeypatch):
    def limit(**traits):
        monkeypatch.setattr(webgpu, "traits", webgpu.traits._replace(**traits))
        if "converts_halves" in traits:  # the shaders' texts depend on it
            monkeypatch.setattr(webgpu, "_pipelines", {})
        plans.clear()

    yield limit
    plans.clear()


@pytest.fixture
def counts(webgpu, monkeypatch):
    """The arguments of the calls that wgpu gets from now on, by name."""
    seen = {}

    def watch(owner, name):
        function, seen[name] = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *given, **named: seen[name].append(given) or function(*given, **named))

    for name in ("create_buffer", "create_bind_group", "create_compute_pipeline"):
        watch(webgpu.gpu, name)
    for name in ("submit", "read_buffer"):
        watch(webgpu.gpu.queue, name)
    return seen


@pytest.mark.parametrize("format", ["array", "packed", "Q4_0", "Q6_K", "gptq"])
def test_a_weight_larger_than_a_binding_is_split(limit, format):
    limit(binding_bytes=24 << 10)
    values = normal((216, 256), "float16")
    weight = {"array": values, "packed": wz.pack(values)}.get(format)
    weight = coded(format, values.shape).make(np.random.default_rng(0)) if weight is None else weight
    assert there(weight).nbytes > 24 << 10
    for rows in (1, 18):
        assert_right(wz.linear, normal((rows, 256)), weight, normal(216))
    assert_right(wz.embedding, weight, np.array([215, 0, 100, 48, 47]))
    assert np.isnan(wz.to_numpy(wz.embedding(there(weight), there(np.array([216, 5]))))).all(1).tolist() == [
        True,
        False,
    ]
    if format != "array":
        equal(wz.dequantize(there(weight)), wz.dequantize(weight))


@pytest.mark.parametrize("format", ["array", "packed", "q4_0"])
@pytest.mark.parametrize("tokens", [1, 6, 70])
def test_experts_larger_than_a_binding_are_split(limit, format, tokens):
    limit(binding_bytes=40 << 10)
    values = normal((8, 45, 256), "float16")  # so that a Weight's slabs end within a vector of the output
    weight = values if format == "array" else wz.pack(values) if format == "packed" else wz.quantize(values, format)
    assert there(weight).nbytes > 40 << 10
    ids = np.resize([6, 0, -1, 7, 3, 1, 5, 2, 4], (tokens, 4 if tokens < 70 else 2))
    assert_right(wz.expert_linear, normal((tokens, 256), "float16"), weight, ids, normal((8, 45)))


@pytest.mark.parametrize("tokens", [1, 5, 60])
def test_a_replay_follows_the_routing_and_survives_a_wrong_id(tokens):
    x, weight, ids = normal((tokens, 32)), normal((4, 9, 32), seed=1), wz.zeros((tokens, 4), "int64", "webgpu")
    operands = there(x), there(weight)
    with wz.capture() as graph:
        out = wz.expert_linear(*operands, ids)
    for choices in ([3, 1, -1, 0], [2, 4, -2, 2**40]):
        wz.copy(chosen := np.resize(choices, ids.shape), out=ids)
        graph.replay()
        is_wrong = (chosen < -1) | (chosen > 3)
        assert np.isnan(wz.to_numpy(out)[is_wrong]).all()
        kept = np.where(is_wrong[..., None], np.float32(0), wz.to_numpy(out))
        assert_matches("expert_linear", kept, x, weight, np.where(is_wrong, -1, chosen))


@pytest.mark.parametrize("op", [wz.causal_conv1d, wz.ssm_scan])
@pytest.mark.parametrize(
    ("q_lens", "slots", "lost", "updated"),
    [
        ([2, 1, 2], [2, 2**40, 0], [2], [0, 2]),
        ([2, 1, 2], [1, 0, 1], [0, 1, 3, 4], [0]),
        ([2, -1, 2], [0, 1, 2], range(6), []),
        ([2, 3, 2], [0, 1, 2], range(6), []),
    ],
)
def test_a_sequence_with_wrong_indices_gives_nan_and_keeps_its_state(op, q_lens, slots, lost, updated):
    shapes = (
        [(6, 8), (8, 4), (3, 3, 8)]
        if op is wz.causal_conv1d
        else [(6, 1, 8), (6, 1), 1, *[(6, 1, 4)] * 2, (3, 1, 8, 4)]
    )
    *inputs, state = (there(normal(shape)) for shape in shapes)
    out = wz.to_numpy(op(*inputs, state, q_lens=there(np.array(q_lens)), slots=there(np.array(slots)))).reshape(6, 8)
    equal(np.isnan(out), np.isin(range(6), lost).repeat(8).reshape(6, 8))
    assert np.flatnonzero((wz.to_numpy(state) != normal(state.shape)).reshape(3, -1).any(1)).tolist() == updated


def test_an_array_past_a_limit_gets_a_clear_error(limit):
    limit(binding_bytes=1 << 20, loop_turns=65535)
    with pytest.raises(wz.UnsupportedError, match="silu: webgpu binds less than 1 MiB at once, and an array spans 2"):
        wz.silu(wz.zeros(1 << 19, "float32", "webgpu"))
    with pytest.raises(wz.UnsupportedError, match="webgpu binds less than 1 MiB"):
        wz.silu(np.zeros(1 << 19, np.float32), backend="webgpu")
    with pytest.raises(wz.UnsupportedError, match="takes at most 240"):
        run(wz.causal_conv1d, normal((1, 4)), normal((4, 241)), normal((1, 240, 4)))
    with pytest.raises(wz.UnsupportedError, match="sums at most 2048 channels"):
        run(
            wz.ssm_scan, normal((1, 1, 1)), normal((1, 1)), normal(1), *normal((2, 1, 1, 2049)), normal((1, 1, 1, 2049))
        )
    limit(binding_bytes=1 << 27)
    with pytest.raises(wz.UnsupportedError, match="would end a loop this long too early"):
        wz.sample(wz.zeros(1 << 20, "float32", "webgpu"))


def test_a_failed_allocation_gets_a_clear_error(webgpu, monkeypatch):
    import wgpu

    def refuse(**_):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left")

    monkeypatch.setattr(webgpu.gpu, "create_buffer", refuse)
    with pytest.raises(wz.BackendError, match="webgpu is out of memory for 99 MiB"):
        wz.zeros(99 << 18, "float32", "webgpu")


def test_a_lost_device_gets_a_clear_error(run_python):
    script = """
import wootz as wz
x = wz.silu(wz.zeros(8, "float32", "webgpu"))
x._device.gpu.destroy()
for call in (lambda: wz.silu(x, out=x), lambda: wz.to_numpy(x), lambda: wz.zeros(1, "float32", "webgpu")):
    try:
        call()
    except wz.BackendError as error:
        print("the WebGPU device is lost" in str(error))
"""
    assert run_python(script).split() == ["True"] * 3


def test_heads_too_wide_for_workgroup_memory():
    assert_right(wz.attention, normal((1, 3, 2, 1030)), *normal((2, 1, 70, 1, 1030), seed=1), causal=True)


def test_attention_without_value_channels_has_an_lse():
    assert_right(wz.attention, *normal((2, 1, 3, 2, 8)), normal((1, 3, 2, 0)), return_lse=True)


def test_long_contexts_and_rows():
    q, k, v = normal((1, 1, 2, 64), "float16"), *normal((2, 1, 40_000, 1, 64), "float16", 1)
    assert_right(wz.attention, q, k, v)
    assert_right(wz.sample, 3 * normal(151_936), top_k=50_000, top_p=0.9, seed=1)


@pytest.mark.parametrize(("dtype", "may_use_wgsl"), [("float16", False), ("float16", True), ("bfloat16", False)])
def test_16_bit_conversions_are_exact(webgpu, limit, dtype, may_use_wgsl):
    limit(converts_halves=False)
    limit(converts_halves=may_use_wgsl and webgpu.converts_halves())
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    finite = np.sort(every[np.isfinite(every.astype(np.float32))].astype(np.float64))
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    hard = np.concatenate(
        [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [65519.9, 65520, 1e30, np.nan]]
    )
    for values, to in ((every, "float32"), (hard.astype(np.float32), dtype)):
        wz.testing.assert_matches("copy", wz.to_numpy(wz.copy(there(values), out_dtype=to)), values, out_dtype=to)


def test_repeated_calls_make_nothing_new(counts):
    x = there(normal((4, 64)))
    for _ in range(2):
        for calls in counts.values():
            calls.clear()
        wz.rms_norm(wz.mul(x, 2.0))
        wz.rms_norm(wz.mul(x, 2.0))
        wz.rms_norm(wz.mul(x, 2.0))
    assert {name: len(calls) for name, calls in counts.items() if calls} == {"submit": 6}


def test_a_decode_step_is_one_submission_and_reads_back_only_the_token(folder, counts):
    generation = wz.llm.load(folder, device="webgpu")._generation([IDS[:5]], 8, temperature=0.5)
    generation.step(), generation.step()
    for calls in counts.values():
        calls.clear()
    generation.step()
    assert [size for *_, size in counts.pop("read_buffer")] == [8]
    assert {name: len(calls) for name, calls in counts.items() if calls} == {"submit": 2}  # the other is that reading


def test_a_replay_runs_no_python_for_a_dispatch_and_submits_before_it_encodes():
    def calls_in_a_replay(count):
        x, one, names = wz.zeros(8, "float32", "webgpu"), np.ones((), np.float32), []
        with wz.capture() as graph:
            for _ in range(count):
                wz.add(x, one, out=x)
        graph.replay()
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
        try:
            graph.replay()
        finally:
            sys.setprofile(None)
        equal(wz.to_numpy(x), 2 * count)
        return names

    few, many = calls_in_a_replay(1), calls_in_a_replay(200)
    assert few == many
    assert many.index("submit") < many.index("create_command_encoder")


def test_only_a_few_graphs_keep_a_command_buffer(webgpu):
    x, graphs = wz.zeros(8, "float32", "webgpu"), []
    for _ in range(20):
        with wz.capture() as graph:
            wz.add(x, 1.0, out=x)
        graphs.append(graph)
    for graph in 2 * graphs:
        graph.replay()
    assert len(webgpu.encoded_ahead) == 8
    equal(wz.to_numpy(x), 40)


def test_long_work_is_divided_among_submissions(limit, counts):
    limit(submission_flops=2 * 64 * 64 * 32 * 4)
    x, weight = there(normal((130, 32))), there(normal((256, 32), seed=1))
    counts["submit"].clear()
    product = wz.linear(x, weight)
    assert len(counts["submit"]) == 3  # of four tiles each
    assert_matches("linear", product, wz.to_numpy(x), wz.to_numpy(weight))
    assert_right(wz.attention, *normal((3, 2, 100, 2, 64)), causal=True)


def test_uploads_do_not_pile_up_and_a_large_buffer_is_used_again(webgpu, counts):
    wz.synchronize()
    counts["read_buffer"].clear()
    for _ in range(3):
        there(np.zeros(10 << 20, np.float32))
    assert len(counts["read_buffer"]) == 1
    first = webgpu.empty((257 << 20,), np.dtype("u1"))._address
    assert webgpu.empty((257 << 20,), np.dtype("u1"))._address == first


def test_a_weight_without_columns_gives_the_bias():
    assert_right(wz.linear, normal((3, 0)), wz.pack(normal((5, 0))), normal(5))


def test_a_chain_passes_on_host_arrays_that_the_adapter_declines(limit):
    limit(binding_bytes=4096)
    q = normal((1, 2, 1, 1024))
    assert wz.explain("attention", q, q, q, backend=["webgpu", "cpu"]).backend == "cpu"
    assert_matches("attention", wz.attention(q, q, q, backend=["webgpu", "cpu"]), q, q, q)


def test_no_other_library_can_share_an_array():
    with pytest.raises(BufferError, match=r"use wootz\.to_numpy"):
        there(normal(4)).__dlpack__()


def test_info_names_the_adapter(capsys, webgpu):
    assert main(["info"]) == 0
    info = webgpu.gpu.adapter.info
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("webgpu adapter")]
    assert f"{info['device']}, through {info['backend_type']}" in line
    assert ("in software" in line) == (info["adapter_type"] == "CPU")


REASON = "import wootz as wz; print(next(info.reason for info in wz.backends() if info.name == 'webgpu'))"


def test_choosing_an_adapter(run_python, webgpu):
    for wanted in ("0", webgpu.gpu.adapter.info["device"][:5].upper()):
        assert run_python(REASON, WOOTZ_WEBGPU_ADAPTER=wanted) == "None"
    assert "neither an adapter's number nor part of its name (0: " in run_python(REASON, WOOTZ_WEBGPU_ADAPTER="abacus")
    assert "wootz[webgpu]" in run_python("import sys; sys.modules['wgpu'] = None; " + REASON)
    assert "finds no adapter" in run_python("import wgpu; wgpu.gpu.enumerate_adapters_sync = list; " + REASON)


def test_the_checker_lets_only_webgpu_flush_subnormals():
    x = np.array([1e-40, 2e-38, 1], np.float32)
    flushed = np.array([0, 0, 0.25], np.float32)
    assert_matches("mul", there(flushed), x, 0.25)
    assert_matches("mul", there(np.array([0, 1, 1], np.float32) * x * np.float32(1e30)), x, 1e30)
    for wrong in (flushed, there(np.array([0, 0, 0], np.float32))):
        with pytest.raises(AssertionError):
            assert_matches("mul", wrong, x, 0.25)
    with pytest.raises(AssertionError):
        assert_matches("mul", there(np.array([0, 0, 2], np.float32)), x, 2.0)
