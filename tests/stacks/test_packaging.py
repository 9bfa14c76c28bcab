"""A wheel and a git URL each install into a clean environment, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llm.samples import random_llama, save

ROOT = Path(__file__).parents[2]
KERNELS = (
    "import pathlib, wootz; print(*sorted(p.name for p in pathlib.Path(wootz.__file__).parent.rglob('kernels/*')))"
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_is_whole(kind, tmp_path):
    def run(*command, cwd=tmp_path):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", project)
        [source] = tmp_path.glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."],
        ):
            run("git", *words, cwd=project)
        source = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "venv", "clean")
    python, wootz = tmp_path / "clean/bin/python", tmp_path / "clean/bin/wootz"
    run(python, "-m", "pip", "install", "--no-compile", source)
    shutil.rmtree(project)

    shipped = {path.name for pattern in ("*.cu", "*.cuh", "*.wgsl") for path in (ROOT / "src").rglob(pattern)}
    assert {"flash.cu", "ptx.cuh", "gemv.wgsl"} <= shipped <= set(run(python, "-c", KERNELS).split())
    assert "torch" not in run(python, "-m", "pip", "list")
    assert run(
        wootz, "generate", "Once", "--raw", "--max-tokens", "4", "--model", save(random_llama(), tmp_path / "model")
    )
    assert "Passed" in run(wootz, "check", "--backend", "cpu", "--op", "rms_norm", "--small")
