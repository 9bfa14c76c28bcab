"""`check`: its outcomes, what it hands a function, and what its reports say."""

import functools
import json
import re
import sys

import numpy as np
import pytest
import torch
from testing.right_kernels import Plain

import wootz as wz
from wootz.core.op import OPS
from wootz.dispatch.choice import BACKENDS
from wootz.dispatch.state import plans
from wootz.testing import check
from wootz.testing.checker import table


def silu(x):
    return Plain().silu(x)


def silu_without_tail(x):
    y = silu(x)
    y[..., x.shape[-1] // 64 * 64 or x.shape[-1] :] = 0
    return y


@pytest.fixture
def registry():
    before = dict(BACKENDS)
    yield
    BACKENDS.clear()
    BACKENDS.update(before)
    plans.clear()


def reasons(report, outcome):
    return {result.reason for result in report.results if result.outcome == outcome}


@pytest.mark.parametrize("op", OPS)
def test_every_op_has_cases_in_every_type_and_mode(op):
    cases = table(op).values()
    for dtype in ("float32", "float16", "bfloat16"):
        assert {case.small for case in cases if case.dtypes == {np.dtype(dtype)}} == {True, False}


def test_an_absent_backend_is_unavailable_and_has_not_passed():
    report = check("silu", "tpu")
    assert not report.passed
    assert report.counts["unavailable"] == len(report.results) > 0
    assert "tpu is not a backend here" in str(report)
    assert "NOT CHECKED" in str(report)


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_an_absent_device_is_unavailable(arrays):
    report = check("silu", silu, arrays=arrays, device="cuda:99")
    assert not report.passed
    assert all(result.outcome == "unavailable" and "cuda:99" in result.reason for result in report.results)


def test_no_fallback_stands_in_for_the_named_backend(registry):
    wz.register_backend("mine", {"rms_norm": lambda x, weight=None: x})
    assert reasons(check("silu", "mine", small=True), "declined") == {"does not implement silu"}
    report = check("rms_norm", "mine", small=True)
    assert "does not take round_normed" in reasons(report, "declined")
    assert report.failures[0].command.startswith("wootz.testing.check('rms_norm', 'mine', case=")


def test_refusals_and_empty_batches_alone_do_not_pass(registry):
    def only_empty(x, weight=None):
        if x.size:
            raise NotImplementedError("too large")
        return x

    wz.register_backend("mine", {"rms_norm": only_empty})
    report = check("rms_norm", "mine", small=True)
    assert report.counts["passed"] > 0
    assert report.counts["failed"] == 0
    assert "too large" in reasons(report, "declined")
    assert not report.passed


def test_a_function_declines_what_its_signature_lacks_and_gets_the_ops_defaults():
    def rms_norm(x, weight, eps=123.0):
        return Plain().rms_norm(x, weight.copy(), eps=eps, axis=-1, weight_offset=0)

    report = check("rms_norm", rms_norm, small=True)
    assert report.passed, report
    assert {"does not take axis", "does not take out", "needs weight"} <= reasons(report, "declined")


def test_a_required_keyword_gets_none_where_that_is_the_default():
    def attention(q, k, v, *, causal, scale):
        return Plain().attention(q, k, v, causal=causal, scale=scale)

    assert check("attention", attention, case="lengths", small=True).passed


@pytest.mark.parametrize("op", OPS)
def test_a_failure_of_any_kind_of_case_can_be_shrunk(op):
    right = getattr(Plain(), op)

    @functools.wraps(right)
    def spoiled(*args, **kwargs):
        result = right(*args, **kwargs)
        (args[2] if result is None else result[0] if isinstance(result, tuple) else result)[...] = 77
        return result

    one_of_each = {case.kind: name for name, case in table(op).items() if case.small}
    for name in one_of_each.values():
        [result] = check(op, spoiled, case=name).results
        assert result.shrunk or not result.elements, result


def test_an_error_on_a_weight_is_a_failure_only_if_the_function_expects_one():
    def unannotated(table, ids):
        return table[ids]

    def annotated(table: wz.Weight, ids):
        return table[ids]

    report = check("embedding", unannotated, case="widths", small=True)
    assert report.passed
    assert reasons(report, "declined") == {"cannot read a Weight"}
    assert "raised TypeError" in check("embedding", annotated, case="widths", small=True).failures[0].reason


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: sys.exit(3), "raised SystemExit"),
        (lambda x: None, "the result needs to be an array, got NoneType"),
        (lambda x: silu(x).astype(np.float64), "out needs type float32, got float64"),
        (lambda x: silu(x).ravel(), "out needs shape (3, 1), got (3,)"),
    ],
)
def test_a_crash_or_a_malformed_result_is_a_failure(function, reason):
    assert reason in check("silu", function, fail_fast=True).failures[0].reason


def test_torch_functions_get_tensors_in_guarded_memory():
    def copy(x, *, out_dtype=None, out=None):
        assert out_dtype in (None, out.dtype)
        return out.copy_(x)

    def overrun(x, *, out=None):
        out.as_strided((out.numel() + 1,), (1,)).zero_()
        return out.copy_(x)

    report = check("copy", copy, arrays="torch", small=True)
    assert report.passed, report
    assert reasons(report, "unavailable") == {"torch has no reversed or unaligned tensors"}
    assert "wrote outside out, at offset 3 " in str(check("copy", overrun, arrays="torch", case="widths/0"))
    assert check("silu", "reference", arrays="torch", case="in-place").passed


def test_dtypes_keep_other_types_away():
    seen = set()

    def rope(x, cos, sin, positions):
        seen.add((x.dtype.name, cos.dtype.name))
        return Plain().rope(x, cos, sin, positions, interleaved=False)

    assert check("rope", rope, dtypes=[torch.bfloat16], small=True).passed
    assert seen == {("bfloat16", "float32")}


def test_values_depend_on_the_seed_and_not_on_the_other_cases():
    def result(**options):
        return next(r for r in check("silu", silu, **options).results if r.case == "widths/30")

    assert result(case="widths") == result(case="widths/30") != result(case="widths/30", seed=1)


def test_a_failure_is_shrunk_and_says_how_to_repeat_it():
    report = check("silu", silu_without_tail, case="ranks", seed=4, dtypes=["float32"])
    [failure] = report.failures
    assert failure.call == "x=float32[5, 4099]"
    assert re.match(r"out\[0, 4096\] is 0, expected \S+, bound \[\S+, \S+\] \(15 of 20495 ", failure.reason)
    assert failure.shrunk.startswith("x=float32[1, 65]\n  out[0, 64] is 0, expected")
    assert failure.command == f"wootz check --impl {__name__}:silu_without_tail --op silu --case ranks/12 --seed 4"
    assert all(text in str(report) for text in (failure.reason, "float32[1, 65]", failure.command))


def test_a_weight_shrinks_in_its_own_format():
    def linear(x, weight):
        return np.zeros((len(x), weight.shape[0]), x.dtype)

    shrunk = check("linear", linear, case="formats/3").failures[0].shrunk
    assert shrunk.startswith("x=float32[1, 32], weight=Weight(q4_0[1, 32])")


def test_reports_give_the_error_in_two_measures():
    def one_place_up(x):
        return np.nextafter(np.ones_like(x), 2)

    [result] = check("rms_norm", one_place_up, case="half-overflow/0").results
    assert (result.nmse, result.ulps) == (pytest.approx(2.0**-20), pytest.approx(2, rel=1e-6))


def test_a_stated_value_is_asserted_beside_the_bound():
    def gelu(x):
        return Plain().gelu(x, approximate="tanh") - np.where(x < 0, np.float32(2e-6), 0)

    [failure] = check("gelu", gelu, case="large-arguments/0").failures
    assert failure.reason.endswith("expected 0 to six decimals")


def test_dependence_on_the_batch_is_noted_unless_it_breaks_a_promise(registry):
    def softcap(x, cap):
        return Plain().softcap(x, cap) * np.float32(1 + 2**-23 * (len(x) > 1))

    report = check("softcap", softcap, case="batch")
    assert report.passed
    assert "note: a row's bits depend on the batch around it" in str(report)

    wz.register_backend("mine", {"softcap": softcap})
    BACKENDS["cpu"] = BACKENDS["mine"]
    assert "row 0 of 67 gives other bits alone" in check("softcap", "cpu", case="batch").failures[0].reason


def test_only_a_backend_has_to_draw_from_the_shared_generator(registry):
    def sample(logits, *, seed):
        return wz.sample(logits, seed=seed + 1, backend="reference")

    assert check("sample", sample, case="distribution/0").passed
    wz.register_backend("mine", {"sample": sample})
    assert "the seed and step draw" in check("sample", "mine", case="distribution/0").failures[0].reason


def test_a_sampler_without_a_seed_is_checked_by_its_distribution():
    def sample(logits, *, temperature):
        return torch.multinomial(torch.softmax(logits / temperature, -1), 1)[:, 0]

    assert check("sample", sample, arrays="torch", case="distribution", dtypes="float32").passed
    greedy = check("sample", lambda logits: logits.argmax(-1), case="distribution/0")
    assert "against a probability of" in greedy.failures[0].reason


def test_a_report_is_valid_json_even_with_infinite_errors():
    report = check("rms_norm", lambda x: x + 1, case="eps/9")
    assert report.nmse == np.inf
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["counts"]["failed"] == 1


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"op_name": "unheard_of"}, ValueError, "check: op needs to be one of add, "),
        ({"implementation": 3}, TypeError, "check: implementation needs to be a backend's name or a function"),
        ({"arrays": "jax"}, ValueError, "check: arrays needs to be 'numpy' or 'torch', got 'jax'"),
        ({"dtypes": ["int8"]}, TypeError, "check: dtypes needs to be float32, float16 or bfloat16, got int8"),
        ({"dtypes": []}, ValueError, "check: dtypes needs at least one type"),
        ({"seed": -1}, ValueError, "check: seed needs to be at least 0"),
        ({"case": "width"}, ValueError, "check: case needs to name"),
    ],
)
def test_a_wrong_call_is_an_error(arguments, error, text):
    with pytest.raises(error, match=re.escape(text)):
        check(**{"op_name": "silu", "implementation": silu} | arguments)
