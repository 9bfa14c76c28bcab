"""Each reason for having no CUDA gets its own message."""

import shutil
from pathlib import Path

import pytest

import wootz as wz

pytest.importorskip("cuda.bindings", reason="needs NVIDIA's bindings, which wootz[test-slow] installs on Linux")
pytestmark = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="a real driver is installed")

TESTS = Path(__file__).parents[1]
SCRIPT = """
import numpy as np, wootz as wz
from wootz.cli import main
main(["info"])
for call in (lambda: wz.zeros(1, "float32", "cuda"), lambda: wz.silu(np.ones(1, "f"), backend="cuda")):
    try:
        call()
    except wz.UnsupportedError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("before", "variable", "reason"),
    [
        ("import sys; sys.modules['cuda'] = None", None, "it needs the extra wootz[cuda13]"),
        ("", None, "no NVIDIA driver is installed"),
        ("", "EMULATE_NO_DEVICE", "the NVIDIA driver finds no GPU"),
        ("", "EMULATE_OLD_DRIVER", "the driver supports CUDA 12 and NVRTC is of CUDA 13"),
    ],
)
def test_the_reason_is_given(run_python, before, variable, reason):
    if variable:
        if not shutil.which("g++"):
            pytest.skip("the emulator needs g++")
        before = f"import sys; sys.path.append({str(TESTS)!r}); from gpu import emulator; emulator.library()"
    printed = run_python(before + SCRIPT, **({variable: 1} if variable else {}))
    assert printed.count(f"not available: {reason}") == 3


def test_importing_wootz_loads_no_gpu_runtime(run_python):
    script = "import sys, numpy, wootz; wootz.silu(numpy.ones(1, 'f')); print('cuda.bindings' in sys.modules)"
    assert run_python(script) == "False"
    assert not next(info for info in wz.backends() if info.name == "cuda").available
