"""The benchmark and `make gpu-check`, rehearsed on the emulator so that a GPU's time is not lost to a slip."""

import json
import os
import re
import shlex
import subprocess
import sys
import types

import pytest
from gpu import gpu_check

import wootz as wz
from wootz.bench.ops import gpu
from wootz.bench.results import Run
from wootz.testing.checker import table
from wootz.testing.runner import Selection

ROOT = gpu_check.HERE.parent.parent


def test_the_command_keeps_the_callers_path_and_refuses_to_run_without_a_gpu(emulator, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('on the path')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = ["make", "gpu-check", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=environment)
    assert done.returncode
    assert "on the path" in done.stdout
    assert "gpu-check needs a GPU (cuda: no NVIDIA driver" in done.stderr


@pytest.fixture
def check(emulator, tmp_path, monkeypatch):
    """Runs the check with the emulator and a preamble in each job. Returns its status and the device's results."""

    def check(device, words, preamble=""):
        script = f"from gpu import emulator\nblock = emulator.installed()\nblock.__enter__()\n{preamble}"
        (tmp_path / "sitecustomize.py").write_text(script)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
        options = gpu_check.parse([str(tmp_path / "out.json"), "--processes", "1", *shlex.split(words)])
        return gpu_check.check([device], options), json.loads(options.path.read_text())[device]

    return check


def test_every_stage_runs_and_is_written_down(check, device, tmp_path):
    status, results = check(device, "--op rope --small --test arrays -k column_slices --rows 1 --type float16")
    assert (status, list(results)) == (0, list(gpu_check.STAGES))
    assert {name.split()[1] for stage in ("first", "checker") for name in results[stage]} == set(
        Selection(small=True).names("rope")
    )
    assert [name.rpartition("::")[2] for name in results["tests"]] == [f"test_column_slices_share_nothing[{device}]"]
    run = Run.load(tmp_path / f"out.{device}.json")
    assert run.finished
    assert len(run.measurements) == len(results["benchmark"]) > 0
    assert re.search("not a GPU|in software", str(run.machine))


INJECTED = """
import os, time, wootz as wz
check = wz.testing.check
def spoiled(op, device, case):
    if case == "ranks/0":
        time.sleep(600)
    if case == "strides/0":
        os.abort()
    if case == "out/0":  # a kernel reads past its array, which leaves the context broken
        x = wz.zeros(4, "float32", "cuda")
        wz.softcap(x._view((4096,), (4,), x.dtype), 1.0)
    return check(op, device, case=case)
wz.testing.check = spoiled
"""


def test_a_hang_a_crash_and_a_fault_each_cost_one_case(check):
    wz.testing.check("softcap", "cuda", small=True)  # compiles, so that only the hang takes long
    status, results = check("cuda", "--stage first --op softcap --patience 15", INJECTED)
    others = {name: item["outcome"] for name, item in results["first"].items() if item["outcome"] != "passed"}
    assert others == {"softcap ranks/0": "hung", "softcap strides/0": "crashed", "softcap out/0": "failed"}
    assert (status, len(results["first"])) == (1, len({case.kind for case in table("softcap").values() if case.small}))


def test_results_outlast_the_end_of_the_time(check, monkeypatch):
    add, clock = gpu_check.Results.add, types.SimpleNamespace(now=0)
    monkeypatch.setattr(gpu_check, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(gpu_check.Results, "add", lambda *given: (add(*given), setattr(clock, "now", 1000)))
    status, results = check("cuda", "--stage first --op softcap", INJECTED)
    outcomes = [item["outcome"] for item in results["first"].values()]
    assert (status, outcomes[0], outcomes[-1]) == (1, "passed", "out of time")


@pytest.mark.parametrize("op", ["attention", "paged_attention"])
def test_the_benchmark_of_decode_attention_checks_its_result(emulator, op):
    setup = gpu._replayed("cuda", 2, gpu._decode, op, gpu.Heads(4, 2, 64), 2, 1088)
    setup.check(result := setup.ours())
    with pytest.raises(AssertionError):
        setup.check(result[::-1])


FIRST_OF_KIND = {}
for _case in gpu.cases("cuda"):
    if _case.type not in ("float32", "bfloat16") and "graph" not in _case.name:
        FIRST_OF_KIND.setdefault((_case.name, _case.type), _case)


@pytest.mark.parametrize("case", FIRST_OF_KIND.values(), ids=lambda case: f"{case.name} {case.type}")
def test_the_benchmarks_cases_check_out_and_agree_with_torch(emulator, monkeypatch, case):
    import torch

    from wootz.bench.ops.measure import _checked
    from wootz.core.arrays import to_torch

    monkeypatch.setattr(gpu, "_BEYOND_CACHE", 1)
    monkeypatch.setattr(gpu, "MANY_ROWS", case.rows)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "from_dlpack", lambda array: to_torch(gpu.wz.to_numpy(array)))
    setup = gpu._replayed("cuda", 2, lambda _: case.build())
    setup.check(ours := setup.ours())
    _checked(setup, "torch", ours)
    for limit in setup.limits.values():
        limit.call()


@pytest.mark.parametrize(("rows", "kind"), [(1, "Q4_0"), (9, gpu.float16)])
def test_the_benchmarks_experts_check_out(emulator, monkeypatch, rows, kind):
    monkeypatch.setattr(gpu, "_BEYOND_CACHE", 1)
    setup = gpu._replayed("cuda", 2, gpu._experts, rows, (16, 40, 128), kind)
    setup.check(setup.ours())
