"""What follows from an `Op` alone, shown on made-up ops with the features that no built-in op has yet."""

import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.core.dtypes import INDICES, float32, int32
from wootz.core.op import OPS, Op
from wootz.core.operand import Input, Output
from wootz.dispatch import choice
from wootz.dispatch.calls import run
from wootz.dispatch.state import plans
from wootz.ops import require
from wootz.testing import checker
from wootz.testing.cases.case import Case, indices, integers
from wootz.testing.checker import Checker, exactly
from wootz.torch import custom_ops
from wootz.torch.schemas import overloads

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def running_sum(x, state, q_lens, slots, *, return_norms: bool = False, out=None, backend=None):
    """Has a state that it updates, sequences of several lengths, and an optional output."""
    return run(OPS["running_sum"], (x, state, q_lens, slots, out, None), (return_norms,), backend)


def define_running_sum(x, state, q_lens, slots, return_norms):
    out = np.zeros(x.shape)
    for t, slot in enumerate(np.repeat(slots, q_lens)):
        state[slot] += x[t]
        out[t] = state[slot]
    return out, np.abs(out).sum(-1)


def running_sum_cases():
    call = {
        "x": integers((9, 5), float32, 1, 9),
        "state": integers((4, 5), float32, 1, 9),
        "q_lens": indices([3, 0, 5]),
        "slots": indices([3, 1, 0]),
    }
    yield Case("plain", **call)
    yield Case("norms", **call, return_norms=True)


def best(x, count: int, *, backend=None):
    """Has outputs that are no parameters, of their own types, with an axis whose size is an option."""
    return run(OPS["best"], (x, None, None), (count,), backend)


def define_best(x, count):
    ids = np.argsort(-x.astype(float), kind="stable")[..., :count]
    return ids, np.take_along_axis(x, ids, -1)


def experts(x, weight, ids, *, out_dtype: Any = None, out=None, backend=None):
    """Has a weight of three axes, and an input of two forms."""
    return run(OPS["experts"], (x, weight, ids, out), (), backend, out_dtype)


def define_experts(x, weight, ids):
    return np.einsum("tc,tknc->tkn" if x.ndim == 2 else "tkc,tknc->tkn", x.astype(float), weight[ids].astype(float))


def experts_cases():
    rest = {"weight": integers((5, 6, 7), float32, 1, 9), "ids": integers((4, 2), int32, 0, 4)}
    yield Case("shared", x=integers((4, 7), float32, 1, 9), **rest)
    yield Case("own", x=integers((4, 2, 7), float32, 1, 9), **rest)


def declare():
    arrays = {
        "x": Input("T, C"),
        "state": Input("S, C", (float32,), updated=True),
        "q_lens": Input("B", INDICES, splits="T"),
        "slots": Input("B", INDICES, indexes="S"),
        "out": Output("T, C"),
        "norms": Output("T", dtype=float32, when="return_norms"),
    }
    op = Op(running_sum, arrays, define_running_sum, check=lambda return_norms: {"return_norms": return_norms})
    yield Checker(op, running_sum_cases, exactly)

    arrays = {
        "x": Input("..., E"),
        "ids": Output("..., count", dtype=int32),
        "values": Output("..., count", dtype=float32),
    }
    op = Op(best, arrays, define_best, check=lambda count: {"count": require.integer("count", count, minimum=1)})
    yield Checker(op, lambda: iter([Case("plain", x=integers((3, 8), float32, 0, 99), count=2)]), exactly)

    arrays = {
        "x": Input("T, K or T, k, K"),
        "weight": Input("E, N, K", may_be_weight=True),
        "ids": Input("T, k", INDICES, indexes="E"),
        "out": Output("T, k, N"),
    }
    yield Checker(Op(experts, arrays, define_experts), experts_cases, exactly)


@pytest.fixture(autouse=True)
def made_up(monkeypatch):
    checkers, backends = {each.op.name: each for each in declare()}, dict(choice.BACKENDS)
    for name, each in checkers.items():
        monkeypatch.setitem(checker._checkers(), name, each)
    with wz.use_backend("reference"):
        yield checkers
    for name in checkers:
        del OPS[name]
    choice.BACKENDS.clear()
    choice.BACKENDS.update(backends)
    plans.clear()


@pytest.fixture
def in_torch(made_up):
    with torch.library._scoped_library("made_up", "DEF") as library:
        for name in made_up:
            custom_ops.register(OPS[name], library)
        yield SimpleNamespace(**{name: getattr(torch.ops.made_up, name) for name in made_up})


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_an_optional_output_is_returned_only_when_asked_for(convert):
    x, state = convert(X), convert(np.ones((2, 2), np.float32))
    assert running_sum(x, state, [2, 1], [1, 0]).tolist() == [[1, 2], [3, 5], [5, 6]]
    out, norms = running_sum(x[:1], state, [1], [0], return_norms=True)
    assert (type(norms), out.tolist(), norms.tolist(), state.tolist()) == (type(x), [[5, 7]], [12], [[5, 7], [3, 5]])


def test_a_capture_records_with_and_without_the_optional_output():
    state = np.zeros((1, 2), np.float32)
    with wz.capture() as graph:
        first = running_sum(X, state, [3], [0])
        _, norms = running_sum(X, state, [3], [0], return_norms=True)
    graph.replay()
    assert (first[-1].tolist(), norms.tolist()) == ([6, 9], [16, 21, 30])


def test_a_registered_function_returns_what_the_op_does():
    def own(x, state, q_lens, slots, *, return_norms):
        return running_sum(x, state, q_lens, slots, return_norms=return_norms, backend="reference")

    wz.register_backend("own", {"running_sum": own})
    assert wz.testing.check("running_sum", "own").counts["passed"] == 2
    assert wz.testing.check("running_sum", own).counts["passed"] == 2


def test_shapes_and_types_of_outputs_follow_from_the_axes():
    ids, values = best(X.T.astype(np.float16), 2)
    assert (ids.dtype, values.dtype) == (int32, float32)
    assert_array_equal(values, [[4, 2], [5, 3]])


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"x": X[0]}, ValueError, "x needs shape [T, K] or [T, k, K], got (2,)"),
        ({"x": np.ones((3, 4, 2))}, ValueError, "ids needs shape (3, 4) to match the k of x, got (3, 1)"),
        ({"weight": wz.pack(X)}, ValueError, "weight needs shape [E, N, K], got (3, 2)"),
        ({"weight": np.ones((4, 5, 3))}, ValueError, "weight needs shape (4, 5, 2) to match the K of x, got (4, 5, 3)"),
        ({"ids": np.ones((3, 1))}, TypeError, "ids needs type int32 or int64, got float64"),
        ({"ids": None}, TypeError, "ids needs to be an array, got None"),
    ],
)
def test_the_checks_of_inputs_follow_from_the_axes(change, error, text):
    with pytest.raises(error, match=re.escape(f"experts: {text}")):
        experts(**{"x": X, "weight": np.ones((4, 5, 2)), "ids": [[0], [1], [3]]} | change)


@pytest.mark.parametrize("name", ["running_sum", "best", "experts"])
def test_the_checker_passes_the_reference_with_each_row_alone_too(name):
    report = wz.testing.check(name, "reference")
    assert {(result.outcome, result.note) for result in report.results} == {("passed", None)}


def test_the_checker_sees_a_state_that_is_not_written_and_shrinks_the_call():
    def forgetful(x, state, q_lens, slots):
        return running_sum(x, state.copy(), q_lens, slots)

    [failure] = wz.testing.check("running_sum", forgetful).failures
    assert failure.reason.startswith("state[0, 0] is ")
    assert re.match(r"x=float32\[\d, 1\], state=float32\[1, 1\], q_lens=int64\[1\]", failure.shrunk)


def test_the_checker_sees_a_token_that_depends_on_its_batch():
    def uneven(x, weight, ids):
        return experts(x, weight, ids) + np.float32(len(x) == 1)

    assert "depend on the batch" in wz.testing.check("experts", uneven).results[0].note


def test_the_schemas(made_up):
    assert [each.schema for name in made_up for each in overloads(OPS[name])] == [
        "running_sum(Tensor x, Tensor(a!) state, Tensor q_lens, Tensor slots) -> (Tensor)",
        "running_sum.norms(Tensor x, Tensor(a!) state, Tensor q_lens, Tensor slots) -> (Tensor, Tensor)",
        "best(Tensor x, int count) -> (Tensor, Tensor)",
        "experts(Tensor x, Tensor weight, Tensor ids, *, ScalarType? out_dtype=None) -> (Tensor)",
        "experts.packed(Tensor x, int weight, Tensor ids, *, ScalarType? out_dtype=None) -> (Tensor)",
    ]


def test_torch_accepts_them(in_torch):
    x, one = torch.tensor(X), torch.tensor([1])
    for overload, arguments in [
        (in_torch.running_sum.default, (x, x.clone(), 3 * one, one)),
        (in_torch.running_sum.norms, (x, x.clone(), 3 * one, one)),
        (in_torch.best.default, (x, 1)),
        (in_torch.experts.default, (x, torch.ones(2, 5, 2), one.expand(3, 4))),
    ]:
        assert set(torch.library.opcheck(overload, arguments).values()) == {"SUCCESS"}


def test_an_op_that_is_declared_by_halves_is_refused(made_up):
    op = OPS["best"]
    with pytest.raises(TypeError, match="best needs a check for its options"):
        Op(best, op.arrays, define_best)
    with pytest.raises(TypeError, match="needs either a bound or find_fault"):
        Checker(op, experts_cases)
