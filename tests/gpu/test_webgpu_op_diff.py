"""`wootz check` on WebGPU: the small cases, and in `make soak` all."""

import json

import pytest

from wootz.cli import main
from wootz.dispatch.choice import BACKENDS

pytestmark = pytest.mark.usefixtures("webgpu")
SIZES = [pytest.param(["--small"], id="small"), pytest.param([], id="all", marks=pytest.mark.soak)]
# The baseline changes how a shader reduces, and limits its bindings and workgroup memory. These ops reach every variant
# of those in float32, so that their other types on the baseline are left to `make soak`.
ALIKE_IN_EVERY_TYPE = {"silu_mul", "rope", "embedding", "linear", "softmax", "log_softmax", "argmax", "sample"}
ALIKE_IN_EVERY_TYPE |= {"rms_norm", "add_rms_norm", "paged_attention"}
# And these run the shader of `silu_mul` with another formula.
ELEMENTWISE = {"add", "mul", "silu", "gelu", "gelu_mul", "softcap", "sigmoid", "sigmoid_mul", "softplus", "relu"}
# These read and write their types as the others do. So they run in float32 and on the baseline, where bindings are
# scarce, and all else of them is left to `make soak`.
ONLY_ON_THE_BASELINE = {"route", "expert_linear", "weighted_sum", "layer_norm", "merge_attention"}
ONLY_ON_THE_BASELINE |= {"causal_conv1d", "gated_delta_rule", "ssm_scan"}
ONLY_ON_THE_BASELINE |= {"attention"}  # `paged_attention` runs its shader in every type


def ops(soaked):
    return [pytest.param(op, marks=[pytest.mark.soak] if op in soaked else []) for op in sorted(BACKENDS["webgpu"].ops)]


@pytest.fixture
def baseline(monkeypatch):
    """It holds for the process in which the command runs the cases, which opens a device of its own."""
    monkeypatch.setenv("WOOTZ_WEBGPU_BASELINE", "1")


def assert_conforms(op, options, capsys):
    status = main(["check", "--backend", "webgpu", "--op", op, "--json", *options])
    [report] = json.loads(capsys.readouterr().out)["reports"]
    others = [case for case in report["results"] if case["outcome"] != "passed"]
    # The docs list these: rows that lie 2^30 elements apart do not fit a buffer or a binding.
    assert [case for case in others if "2^30-apart" not in case["call"] or case["outcome"] == "failed"] == []
    assert (status, report["op"]) == (0, op)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("op", ops(soaked=ONLY_ON_THE_BASELINE))
def test_with_all_that_the_adapter_has(op, size, capsys):
    assert_conforms(op, size, capsys)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("op", ops(soaked=ELEMENTWISE))
def test_without_optional_features_and_with_the_default_limits(baseline, op, size, capsys):
    types = ["--dtype", "float32"] if "--small" in size and op in ALIKE_IN_EVERY_TYPE | ONLY_ON_THE_BASELINE else []
    assert_conforms(op, [*size, *types], capsys)


def test_the_baseline_is_granted_no_more(baseline, run_python):
    script = "import wootz as wz; gpu = wz.zeros(1, 'int32', 'webgpu')._device.gpu; print(gpu.features, gpu.limits)"
    granted = run_python(script)
    assert "subgroup" not in granted
    assert "'max-storage-buffers-per-shader-stage': 8," in granted
    assert "'max-compute-workgroup-storage-size': 16384," in granted
