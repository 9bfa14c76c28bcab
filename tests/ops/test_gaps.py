"""Each of our backends has one planner for every op, or declares that it lacks the op and why."""

import numpy as np
import pytest

import wootz as wz
from wootz.backends import planners
from wootz.cli import main
from wootz.core.op import OPS
from wootz.dispatch import choice, state

# Every op that a backend lacks. The reasons are in the backend's `gaps`.
GAPS = {"cpu": set(), "cuda": set(), "webgpu": set()}
X = np.ones((2, 8), np.float32)


@pytest.fixture
def replanned():
    state.plans.clear()
    choice._warned.clear()
    yield
    state.plans.clear()


@pytest.fixture
def without_silu(replanned, monkeypatch):
    monkeypatch.setattr(type(choice.CPU), "gaps", {"silu": "it has no exp"})


@pytest.mark.parametrize("name", GAPS)
def test_the_gaps_are_these_and_declared(name):
    declared = choice.BACKENDS[name].gaps
    assert declared.keys() == GAPS[name] <= OPS.keys()
    assert all(declared.values())
    counts = {op.name: len(list(planners.find_planners(name, op))) for op in OPS.values()}
    assert counts == {op: 0 if op in declared else 1 for op in OPS}


def test_a_call_names_the_gap(without_silu):
    with pytest.raises(wz.UnsupportedError, match=r"^silu: cpu does not implement silu: it has no exp$"):
        wz.silu(X, backend="cpu")
    with pytest.warns(wz.FallbackWarning, match="runs on reference, because cpu does not implement silu: it has no"):
        wz.testing.assert_matches("silu", wz.silu(X), X)
    assert next(set(info.ops) for info in wz.backends() if info.name == "cpu") == OPS.keys() - {"silu"}


def test_the_checker_names_the_gap(without_silu):
    report = wz.testing.check("silu", "cpu", small=True)
    assert not report.passed
    assert {(each.outcome, each.reason) for each in report.results} == {
        ("declined", "does not implement silu: it has no exp")
    }


def test_info_names_the_gap(without_silu, capsys):
    assert main(["info"]) == 0
    assert f"available, {len(OPS) - 1} of {len(OPS)} ops; lacks silu: it has no exp\n" in capsys.readouterr().out


def test_an_undeclared_gap_is_named_too(replanned, monkeypatch):
    monkeypatch.setattr(planners, "_modules", lambda backend: ["norm"])
    with pytest.raises(wz.UnsupportedError, match="silu: cpu has no planner for silu, and declares no gap"):
        wz.silu(X, backend="cpu")


def test_kernels_are_imported_only_for_the_ops_that_are_called(run_python):
    script = """
import sys, numpy as np, wootz as wz
def loaded():
    return sorted(name for name in sys.modules if ".kernels." in name or name == "numba")
print(loaded(), len(wz.backends()), loaded())
wz.explain("rms_norm", np.ones(4, "f"))
print(loaded())
"""
    own = [f"wootz.backends.cpu.kernels.{name}" for name in ("columns", "norm")]  # the norm imports the former
    assert run_python(script) == f"[] 4 []\n{own}"
