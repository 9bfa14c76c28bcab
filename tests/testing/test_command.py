"""`wootz check`."""

import json
import shlex

import pytest
from llm.samples import random_llama, save

from wootz.cli import main

KERNELS = '''
import ctypes
import numpy as np
import wootz as wz

def silu(x):
    print("chatter")
    return wz.silu(x, backend="reference")

def rectifier(x):
    return np.maximum(x, 0).astype(x.dtype)

def segfaults_at_width_3(x):
    return ctypes.string_at(0) if x.shape[-1] == 3 and x.dtype == "float32" else silu(x)

def segfaults(x):
    ctypes.string_at(0)

def silu_mul(gate, up):
    return wz.silu_mul(gate, up, backend="reference")

first_weights = []

def wrong_after_the_first_layer(x, residual, weight, *, eps):
    """The first layer's two calls are right."""
    if len(first_weights) < 2 and weight.tobytes() not in first_weights:
        first_weights.append(weight.tobytes())
    normed, summed = wz.add_rms_norm(x, residual, weight, eps=eps, backend="reference")
    return normed * np.float32(1 if weight.tobytes() in first_weights else 1.001), summed
'''


@pytest.fixture
def wootz_check(tmp_path, monkeypatch, capfd):
    """Runs the command beside a module `mine`, and gives its status, stdout and stderr."""
    (tmp_path / "mine.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)

    def run(line):
        capfd.readouterr()
        return main(["check", *shlex.split(line)]), *capfd.readouterr()

    return run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(random_llama(), tmp_path_factory.mktemp("llama"))


def results(out):
    return [result for report in json.loads(out)["reports"] for result in report["results"]]


def test_prints_a_table_of_ops_and_backends_with_progress_apart(wootz_check):
    status, out, err = wootz_check("--op add --op argmax --case widths --small --backend cpu --backend reference")
    header, add, argmax, _, verdict = out.splitlines()
    assert (status, header.split(), verdict) == (0, ["op", "cpu", "reference"], "Passed: 106 cases")
    assert add.count("26 passed (NMSE") == 2
    assert argmax.split() == ["argmax", "27", "passed", "27", "passed"]
    assert "checking argmax on reference" in err


def test_an_absent_backend_fails_the_run_beside_one_that_passes(wootz_check):
    status, out, _ = wootz_check("--backend reference --backend tpu --op silu --case zeros")
    assert status == 1
    assert "tpu, silu: unavailable: tpu is not a backend here" in out
    assert "NOT CHECKED" in out


def test_json_stays_clean_of_a_kernels_prints(wootz_check):
    status, out, err = wootz_check("--impl mine:silu --case zeros --dtype float16 --json")
    assert (status, json.loads(out)["passed"]) == (0, True)
    assert [(r["case"], r["outcome"], r["elements"]) for r in results(out)] == [("zeros/1", "passed", 210)]
    assert "chatter" in err


def test_the_printed_command_reproduces_a_failure(wootz_check):
    status, out, _ = wootz_check("--impl mine:rectifier --op silu --case ranks --seed 7 --json")
    failure = results(out)[1]
    assert (status, failure["outcome"]) == (1, "failed")
    status, out, _ = wootz_check(failure["command"].removeprefix("wootz check"))
    assert status == 1
    assert failure["reason"] in out


def test_a_segfault_fails_its_case_and_the_others_still_run(wootz_check):
    status, out, _ = wootz_check("--impl mine:segfaults_at_width_3 --op silu --case widths --json")
    [failure] = [result for result in results(out) if result["outcome"] != "passed"]
    assert (status, len(results(out))) == (1, 78)
    assert (failure["case"], failure["reason"]) == ("widths/6", "crashed: the process was killed by SIGSEGV")


def test_it_gives_up_on_a_kernel_that_always_crashes(wootz_check):
    status, out, _ = wootz_check("--impl mine:segfaults --op silu --case widths")
    assert status == 1
    assert "3 failed, 75 unavailable" in out


@pytest.mark.parametrize("options", ["--backend cpu", "--backend cpu --quantize q4_0"])
def test_a_model_passes_call_by_call(wootz_check, model, options):
    status, out, _ = wootz_check(f"--model {model} {options} --json")
    assert status == 0
    assert {result["outcome"] for result in results(out)} == {"passed"}
    places = {result["case"] for result in results(out)}
    assert {"input, embedding", "layer 0, linear of qkv", "layer 1, write_kv", "output, linear of head"} < places


def test_a_function_without_out_is_checked_in_a_model(wootz_check, model):
    status, out, _ = wootz_check(f"--model {model} --impl mine:silu_mul --json")
    assert status == 0
    assert [result["case"] for result in results(out)][:2] == ["layer 0, silu_mul", "layer 1, silu_mul"]


def test_a_model_names_the_first_layer_and_op_out_of_bounds(wootz_check, model):
    status, out, _ = wootz_check(f"--model {model} --impl mine:wrong_after_the_first_layer --op add_rms_norm")
    assert status == 1
    assert "2 passed, 1 failed" in out
    assert out.endswith("the first call out of bounds is layer 1, add_rms_norm of mlp_norm\n")


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("--op rectifier", 2, "needs to be one of add, "),
        ("--impl mine", 2, "needs to be module:function"),
        ("--impl mine:rectifier", 2, "'rectifier' is not the name of an op"),
        ("--impl absent:silu", 2, "cannot import absent:silu: ModuleNotFoundError"),
        ("--impl mine:first_weights --op silu", 2, "needs to be a function, got list"),
        ("--case nothing", 2, "name or kind 'nothing'"),
        ("--dtype int8", 2, "needs to be float32, float16 or bfloat16"),
        ("--quantize q4_0", 2, "needs --model"),
        ("--model . --small", 2, "takes no"),
        ("--model .", 1, "config.json"),
    ],
)
def test_a_mistake_gets_one_line(wootz_check, line, status, text):
    result = wootz_check(line)
    assert result[:2] == (status, "")
    [message] = result[2].splitlines()
    assert text in message


def test_an_absent_backend_is_shown_and_not_counted(wootz_check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("WOOTZ_WEBGPU_ADAPTER", "abacus")
    status, out, _ = wootz_check("--op argmax --case widths --small")
    assert (status, out.splitlines()[-1]) == (0, "Passed: 54 cases")
    assert out.splitlines()[1].split() == ["argmax", "27", "passed", *["27", "unavailable"] * 2, "27", "passed"]


def test_a_lost_device_costs_only_its_own_case(tmp_path, monkeypatch, capsys):
    (tmp_path / "faulting.py").write_text("""
import wootz as wz

def lost():
    raise wz.BackendError("an illegal memory access")

def silu(x):
    if x.shape[-1] == 2:
        wz.synchronize = lost
    wz.synchronize()
    return wz.silu(x, backend="reference")
""")
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--impl", "faulting:silu", "--case", "widths", "--dtype", "float32", "--json"]) == 1
    outcomes = [result["outcome"] for result in json.loads(capsys.readouterr().out)["reports"][0]["results"]]
    assert outcomes[:3] == ["passed", "failed", "passed"]
    assert outcomes.count("failed") == 1
