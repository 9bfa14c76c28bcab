"""`wootz check` on WebGPU: the small cases, and in `make soak` all."""

import json
import os

from wootz.cli import main
from wootz.core.op import OPS


def assert_conforms(capsys):
    status = main(["check", "--backend", "webgpu", "--json", *["--small"] * (not os.environ.get("WOOTZ_SOAK"))])
    reports = json.loads(capsys.readouterr().out)["reports"]
    others = [case for report in reports for case in report["results"] if case["outcome"] != "passed"]
    # The docs list these: rows that lie 2^30 elements apart do not fit a buffer or a binding.
    assert [case for case in others if "2^30-apart" not in case["call"] or case["outcome"] == "failed"] == []
    assert (status, {report["op"] for report in reports}) == (0, set(OPS))


def test_with_all_that_the_adapter_has(webgpu, capsys):
    assert_conforms(capsys)


def test_without_optional_features_and_with_the_default_limits(webgpu, capsys, monkeypatch, run_python):
    monkeypatch.setenv("WOOTZ_WEBGPU_BASELINE", "1")
    script = "import wootz as wz; gpu = wz.zeros(1, 'int32', 'webgpu')._device.gpu; print(gpu.features, gpu.limits)"
    granted = run_python(script)
    assert "subgroup" not in granted
    assert "'max-storage-buffers-per-shader-stage': 8," in granted
    assert "'max-compute-workgroup-storage-size': 16384," in granted
    assert_conforms(capsys)
