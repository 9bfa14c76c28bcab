"""A custom op is declared, called, captured and timed like one of ours."""

import inspect
import math
import pickle

import numpy as np
import pytest
import torch

import wootz as wz
from wootz import kernel as wk
from wootz.core.op import OPS


@wk.op(table="V, N", ids=wk.Input("T", indexes="V"), x=wk.Input("T, N", in_place=True), bias="N", out="T, N", lse="T")
def lookup(table, ids, x, bias=None, *, scale=1.0):
    """Adds a table's rows to x, and gives the log of each row's sum of exponentials too."""
    y = x + scale * table[ids] + (0 if bias is None else bias)
    top = y.max(-1)
    return y, top + np.log(np.exp(y - top[:, None]).sum(-1))


@wk.routine
def _add(first, last, table, ids, x, bias, scale, out, sums):
    for t in range(first, last):
        for i in range(0, x.width, wk.STEP):
            y = wk.fma(table[ids.integer(t)].load(i), scale, x[t].load(i))
            y = y + bias.load(i) if bias.present else y
            sums[t].store(i, y)
            out[t].store(i, y)


@wk.routine
def _log_sum_exp(first, last, sums, lse):
    for t in range(first, last):
        maxes, total = wk.full(wk.WIDE, -math.inf), wk.zeros(wk.WIDE)
        for i in range(0, sums.width, wk.STEP):
            maxes = wk.maximum(sums[t].load_or(i, -math.inf), maxes)
        top = wk.row_max(maxes)
        for i in range(0, sums.width, wk.STEP):
            total += wk.exp(sums[t].load_or(i, -math.inf) - top)
        lse[t].store(0, top + math.log(wk.row_sum(total)))


@lookup.planner
def _(program, table, ids, x, bias, out, lse, scale):
    (count, width), sums = x.shape, program.temp(*x.shape)
    arguments = wk.rows(table), wk.row(ids), wk.rows(x), wk.row(bias), scale, wk.rows(out), sums
    program.launch(_add, count, 8 * width, *arguments)
    program.launch(_log_sum_exp, count, 8 * width, sums, wk.per_row(lse))


TABLE, X = np.arange(12, dtype=np.float32).reshape(4, 3), np.ones((2, 3), np.float32)


@pytest.mark.slow
def test_indices_optional_inputs_two_outputs_and_two_launches_pass_the_checker():
    report = wz.testing.check(lookup, options={"scale": 0.5}, small=True)
    assert report.passed, report
    kinds = {result.case.partition("/")[0] for result in report.results if result.outcome == "passed"}
    assert kinds >= {"widths-N", "widths-V", "empty", "strides", "out", "offsets", "in-place", "absent", "types", "nan"}


def test_it_looks_like_one_of_our_ops():
    wanted = "(table, ids, x, bias=None, *, scale=1.0, out=None, lse=None, out_dtype=None, backend=None)"
    assert str(inspect.signature(lookup)) == wanted
    assert lookup.__doc__.startswith("Adds")
    assert pickle.loads(pickle.dumps(lookup)) is lookup
    assert wz.explain(lookup, TABLE, [0, 1], X).backend == "cpu"
    assert "lookup" not in OPS


def test_torch_tensors_in_place():
    x = torch.ones(2, 3)
    out, lse = lookup(torch.from_numpy(TABLE), torch.tensor([3, 0]), x, scale=2, out=x)
    assert out is x
    assert x.tolist() == [[19, 21, 23], [1, 3, 5]]
    torch.testing.assert_close(lse, x.logsumexp(-1))


def test_a_replay_reads_its_arrays_afresh_and_never_strays():
    ids = np.array([0, 1])
    with wz.capture() as graph:
        doubled = wz.mul(lookup(TABLE, ids, X)[0], 2.0)
    ids[:] = 2, 10**9
    graph.replay()
    assert doubled.tolist() == [[14, 16, 18], [2, 2, 2]]


def test_a_threads_share_has_the_bits_of_a_call_alone():
    rng = np.random.default_rng(0)
    table, x, ids = *rng.standard_normal((2, 300, 700), np.float32), rng.permutation(300)
    whole = lookup(table, ids, x)[1]
    assert whole.tolist() == [lookup(table, ids[t : t + 1], x[t : t + 1])[1].item() for t in range(300)]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ids": [0, 4]}, ValueError, "ids needs values from 0 to 3, the V of table, got 4"),
        ({"ids": [0]}, ValueError, r"x needs shape \(1, 3\) to match the T of ids"),
        ({"ids": X[:, 0]}, TypeError, "ids needs type int32 or int64"),
        ({"x": None}, TypeError, "x needs to be an array, got None"),
        ({"scale": "2"}, TypeError, "scale needs to be a number"),
        ({"out": TABLE[:2]}, ValueError, "out needs to share no memory with table"),
        ({"table": wz.pack(TABLE)}, TypeError, "table needs"),
    ],
)
def test_a_wrong_call(changes, error, message):
    with pytest.raises(error, match=f"^lookup: {message}"):
        lookup(**{"table": TABLE, "ids": [0, 1], "x": X} | changes)


def test_float64_and_an_op_without_a_planner_run_the_definition():
    with pytest.warns(wz.FallbackWarning, match="lookup: runs on reference, because cpu does not compute in float64"):
        assert lookup(TABLE.astype(float), [0, 1], X)[0].dtype == np.float64

    @wk.op(x="...", out="...")
    def relu(x):
        x *= -1  # on a copy
        return x

    wz.register_backend("of_our_relu", {})
    try:
        with pytest.raises(wz.UnsupportedError, match="does not run custom ops"):
            relu(X, backend="of_our_relu")
    finally:
        del wz.dispatch.choice.BACKENDS["of_our_relu"]
    with pytest.warns(wz.FallbackWarning, match="has no kernel for it"):
        assert (relu(X) == -1).all()
    assert (wz.relu(X) == 1).all()


def test_an_option_as_an_axis_and_an_axis_twice():
    corner = wk.op(x="N, N", out="k, k")(lambda x, *, k: x[:k, :k])
    assert corner(TABLE[:3], k=2, backend="reference").tolist() == [[0, 1], [3, 4]]
    with pytest.raises(ValueError, match=r"x needs shape \[N, N\], got \(4, 3\)"):
        corner(TABLE, k=2)
    with pytest.raises(wz.BackendError, match=r"the definition needs to return shape \(5, 5\) for out, got \(3, 3\)"):
        corner(TABLE[:3], k=5, backend="reference")


@pytest.mark.parametrize(
    ("arrays", "definition", "message"),
    [
        ({"x": "N"}, lambda x: x, "it needs an output"),
        ({"x": "N", "out": "N"}, lambda x, eps: x, "eps needs axes, or else to come after a"),
        ({"x": "N", "out": "N"}, lambda *x: x, "x needs to be a parameter that can be passed by name"),
        ({"x": "N", "out": "M"}, lambda x: x, "the outputs' axis M needs to be an option"),
        ({"x": "N, ...", "out": "N"}, lambda x: x, "x needs names of axes"),
        ({"x": "N, 3", "out": "N"}, lambda x: x, "x needs names of axes"),
        ({"x": ("N",), "out": "N"}, lambda x: x, "x needs axes such as"),
        ({"x": "N", "out": "N"}, lambda x=1: x, "x is an array, so its default needs to be None"),
        ({"x": "N", "out": "N"}, lambda x=None: x, "it needs an input of floats"),
        ({"x": "N", "out": "N"}, lambda x, *, backend: x, "backend needs another name"),
        ({"x": "N", "i": wk.Input("T", indexes="V"), "out": "T"}, lambda x, i: x, "i needs to index an axis"),
        ({"x": "N"} | {f"out{n}": "N" for n in range(15)}, lambda x: x, "it takes at most 15 arrays"),
    ],
)
def test_a_wrong_declaration(arrays, definition, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wk.op(**arrays)(definition)


def test_a_planner_needs_every_array_and_option():
    with pytest.raises(TypeError, match=r"needs to take \(program, table, ids, x, bias, out, lse, scale\)"):
        lookup.planner(lambda program, x, out: None)


@wk.routine
def _map(first, last, function, x, out):
    for i in range(0, x.size, wk.STEP):
        out.store(i, function(x.load(i), i))


def mapped(function, x):
    apply = wk.op(x="N", out="N")(lambda x: x)
    apply.planner(lambda program, x, out: program.launch(_map, 1, 1, wk.traced(function), wk.row(x), wk.row(out)))
    return apply(np.asarray(x, np.float32))


def test_log_is_good_to_two_units_of_the_last_place():
    positive = np.concatenate([np.arange(1, 0x7F800000, 4099), 0x3F800000 + np.arange(-5000, 5000)])
    x = positive.astype(np.uint32).view(np.float32)
    exact = np.log(x.astype(float))
    assert (np.abs(mapped(lambda v, _: wk.log(v), x) - exact) <= 2 * np.spacing(np.abs(exact).astype(np.float32))).all()
    got = mapped(lambda v, _: wk.log(v), [0, -0.0, np.inf, -1, -np.inf, np.nan])
    np.testing.assert_array_equal(got, [-np.inf, -np.inf, np.inf, np.nan, np.nan, np.nan])


def test_integers_yield_to_floats_and_functions_take_any_number():
    def function(v, i):
        return v + (i + 1) * 0.5 + (i + 1) / 4 + wk.where(v > 0, 1, 0) * 0.125 + wk.exp(i) + wk.tanh(0.0) + wk.sqrt(4)

    assert mapped(function, [0, 1]).tolist() == [3.75, 4.875]


@wk.traced
def _signed(v, sign):
    return v if sign == "plus" else -v


_BYTE = np.uint8(200)


@wk.routine
def _with_constants(v, i):
    return _signed(v, "plus") * 3 + _signed(v, "minus") + _BYTE + wk.fma(i + 1, 2, 3)


def test_a_routine_passes_on_strings_and_unsigned_numbers_and_fma_takes_integers():
    assert mapped(_with_constants, [0, 1]).tolist() == [205, 207]


def test_a_complex_result_is_refused():
    with pytest.raises(wz.BackendError, match="needs to return real numbers for out"):
        wk.op(x="N", out="N")(lambda x: np.fft.fft(x))(X[0], backend="reference")


def test_the_benchmark_times_both_after_holding_them_to_the_definition():
    def peer(table, ids, x, shift=0):
        y = x + table[ids]
        return y + shift, np.log(np.exp(y).sum(-1))

    comparison = wz.bench.compare(lookup, peer, TABLE, [0, 1], X)
    assert comparison.speedup == comparison.peer_seconds / comparison.seconds > 0
    with pytest.raises(ValueError, match=r"the peer needs to give the results of .*, and is off by 2\.45"):
        wz.bench.compare(lookup, lambda *arrays: peer(*arrays, shift=1), TABLE, [0, 1], X)
    with pytest.raises(ValueError, match="has NaN or infinities in other places"):
        wz.bench.compare(lookup, lambda *arrays: peer(*arrays, shift=np.nan), TABLE, [0, 1], X)
    with pytest.raises(ValueError, match=r"gives shapes \[\(2, 3\)\] in place of \[\(2, 3\), \(2,\)\]"):
        wz.bench.compare(lookup, lambda *arrays: peer(*arrays)[0], TABLE, [0, 1], X)
    with pytest.raises(TypeError, match="op needs to be made by"):
        wz.bench.compare(wz.relu, np.abs, X)
