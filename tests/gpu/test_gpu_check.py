"""The benchmark and `make gpu-check`, rehearsed on the emulator so that a GPU's time is not lost to a slip."""

import json
import os
import subprocess

import pytest
from gpu import gpu_check

from wootz.bench.ops import gpu

ROOT = gpu_check.HERE.parent.parent


def test_the_command_refuses_to_run_without_a_gpu(emulator):
    done = subprocess.run(["make", "gpu-check"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode
    assert "gpu-check needs a GPU: no NVIDIA driver" in done.stderr


def test_every_stage_runs_and_is_written_down(emulator, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from gpu import emulator\nblock = emulator.installed()\nblock.__enter__()"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT / "tests")]))
    bench = [*gpu_check.BENCH, "--op", "rms_norm", "--rows", "1", "--rounds", "1"]
    stages = {
        gpu_check.op_diff: ["--op", "silu", "--small"],
        gpu_check.tests: [*gpu_check.TESTS, "-k", "column_slices"],
    }
    assert gpu_check.main(tmp_path / "out.json", stages | {gpu_check.benchmark: bench}) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert [report["op"] for report in results["op_diff"]["reports"]] == ["silu"]
    assert results["tests"]["tests"] == {"test_column_slices_share_nothing": "passed"}
    assert len(results["benchmark"]["run"]["measurements"]) == 2
    assert "not a GPU" in results["benchmark"]["run"]["machine"]["cuda:0"]

    assert gpu_check.main(tmp_path / "out.json", {gpu_check.op_diff: ["--op", "nothing"]}) == 1


FIRST_OF_KIND = {}
for _case in gpu.cases("cuda"):
    if _case.type not in ("float32", "bfloat16"):
        FIRST_OF_KIND.setdefault((_case.name, _case.type), _case)


@pytest.mark.parametrize("case", FIRST_OF_KIND.values(), ids=lambda case: f"{case.name} {case.type}")
def test_the_benchmarks_cases_check_out_and_agree_with_torch(emulator, monkeypatch, case):
    import torch

    from wootz.bench.ops.measure import _checked
    from wootz.core.arrays import to_torch

    monkeypatch.setattr(gpu, "_BEYOND_CACHE", 1)
    monkeypatch.setattr(gpu, "ROWS", (16,))
    monkeypatch.setattr(gpu, "MANY_ROWS", case.rows)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "from_dlpack", lambda array: to_torch(gpu.wz.to_numpy(array)))
    setup = case.build()
    setup.check(ours := setup.ours())
    _checked(setup, "torch", ours)
    for limit in setup.limits.values():
        limit.call()
