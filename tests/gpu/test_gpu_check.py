"""The benchmark and `make gpu-check`, rehearsed on the emulator so that a GPU's time is not lost to a slip."""

import json
import os
import re
import subprocess

import pytest
from gpu import gpu_check

from wootz.bench.ops import gpu

ROOT = gpu_check.HERE.parent.parent


def test_the_command_refuses_to_run_without_a_gpu(emulator):
    done = subprocess.run(["make", "gpu-check"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode
    assert "gpu-check needs a GPU (cuda: no NVIDIA driver" in done.stderr


def test_every_stage_runs_and_is_written_down(emulator, device, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from gpu import emulator\nblock = emulator.installed()\nblock.__enter__()"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT / "tests")]))
    bench = ["--op", "rms_norm", "--rows", "1", "--rounds", "1"]
    stages = {
        gpu_check.tests: ["-k", f"column_slices and {device}"],
        gpu_check.op_diff: ["softcap"],
        gpu_check.benchmark: bench,
    }
    assert gpu_check.main(tmp_path / "out.json", [device], stages) == 0
    results = json.loads((tmp_path / "out.json").read_text())[device]
    assert [report["op"] for report in results["op_diff"]["reports"]] == ["softcap"]
    assert results["tests"]["tests"] == {f"test_column_slices_share_nothing[{device}]": "passed"}
    assert len(results["benchmark"]["run"]["measurements"]) == 2
    assert re.search("not a GPU|in software", str(results["benchmark"]["run"]["machine"]))

    assert gpu_check.main(tmp_path / "out.json", [device], {gpu_check.op_diff: ["nothing"]}) == 1
    monkeypatch.setattr(gpu_check, "SECONDS", 0)
    assert gpu_check.main(tmp_path / "out.json", [device], stages) == 1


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
