"""The NEON path, on Debian's arm64 Python under qemu. That proves its logic, and says nothing of its speed."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cpu.op_groups import GROUPS
from sharing import one_at_a_time

import wootz as wz
from wootz.core import cache

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run on this processor itself"),
]
_NEEDED = ("gguf", "llvmlite", "ml_dtypes", "numba", "numpy")
PACKAGES = [f"{name}=={importlib.metadata.version(name)}" for name in _NEEDED]
PATH = [Path(__file__).parents[1], Path(wz.__file__).parents[1]]
TARGET = "from wootz.backends.cpu.isa import TARGET; print(TARGET)"
CROSS = (
    "from cpu.cross import *; from wootz.backends.cpu.isa import Target; compile_for({}); plan_small_cases({}, 9, {})"
)


def run(*command, **variables):
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*PATH, *variables.get("PYTHONPATH", ())]))
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def on_arm():
    if missing := [tool for tool in ("qemu-aarch64", "mmdebstrap") if not shutil.which(tool)]:
        pytest.skip(f"needs {missing[0]}")

    def build():
        with tempfile.TemporaryDirectory() as folder:
            choices = "--mode=chrootless", "--variant=extract", "--arch=arm64", "--include=python3,libstdc++6"
            run("mmdebstrap", *choices, "bookworm", f"{folder}/root")
            wheels = "--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64", "--python-version=3.11"
            run(
                sys.executable,
                "-m",
                "pip",
                "install",
                "--only-binary=:all:",
                *wheels,
                f"-t{folder}/root/site",
                *PACKAGES,
            )
            shutil.move(f"{folder}/root", draft := f"{root}.draft")
            os.rename(draft, root)

    root = cache.folder() / "-".join(["arm", *PACKAGES])
    with one_at_a_time(root.name):
        if not root.exists():
            build()
    python = "-L", root, root / "usr/bin/python3.11"
    return lambda cpu, *words: run("qemu-aarch64", "-cpu", cpu, *python, *words, PYTHONPATH=[root / "site"])


@pytest.mark.parametrize(
    ("cpu", "has_dot", "group", "cases"),
    [
        # `linear` reaches all that is written for NEON alone. The other ops differ only in their tiles' sizes.
        ("neoverse-n1", True, "linear", "sample"),
        *(pytest.param("neoverse-n1", True, group, "every", marks=pytest.mark.soak) for group in GROUPS),
        # Without `sdot`, the integer products are those of the portable path.
        pytest.param("cortex-a72", False, "linear", "every", marks=pytest.mark.soak),
    ],
)
def test_ops_pass_the_checker_and_stay_in_bounds(on_arm, cpu, has_dot, group, cases):
    ops = GROUPS[group]
    target = on_arm(cpu, "-c", TARGET)
    assert ("+dotprod" in target) == has_dot
    run(sys.executable, "-c", CROSS.format(target, ops, cases == "every"))
    for op in ops:  # a process each, as qemu keeps a record of every page that the checker has ever mapped
        assert on_arm(cpu, "-m", "cpu.on_path", cases, "9", op) == "neon 4"


def test_the_compiler_and_the_pool_work_there(on_arm, tmp_path, monkeypatch):
    monkeypatch.setenv("WOOTZ_CACHE_DIR", str(tmp_path))
    assert on_arm("neoverse-n1", "-m", "cpu.float_modes") == "untouched"


def test_products_multiply_by_lanes(tmp_path):
    script = """
from cpu.cross import *
compile_for(isa.Target("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod"))
x = np.ones((200, 64), np.float16)
with wz.capture():
    wz.linear(x, wz.pack(x)), wz.linear(x, wz.quantize(x, "q4_0"), activations="int8")
"""
    run(sys.executable, "-c", script, WOOTZ_CACHE_DIR=tmp_path / "cache", WOOTZ_ASSEMBLY_DIR=tmp_path)
    lines = [line.split() for path in tmp_path.glob("*multiply*.s") for line in path.read_text().splitlines()]
    assert {"sdot", "fmla"} <= {words[0] for words in lines if words and words[-1].endswith("[3]")}
