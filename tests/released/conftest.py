"""These tests hold today's code to the last release, whose sources they take from the repository's history."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import wootz as wz

RELEASE = "2073458e6bdc2a3e07610563aba2d1583232a1ea"
LATER_RELEASE = "8b110cc8f57a4937dd41e8b0f6e0467087fb3e3d"
HERE = Path(__file__).parent


def _runner(sources, backend):
    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(sources), "WOOTZ_BACKEND": backend}
        done = subprocess.run([sys.executable, *arguments], cwd=HERE, env=environment, capture_output=True, timeout=900)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    # If an installed copy came first on the path, today's code would be compared with itself.
    assert Path(run("-c", "import wootz; print(wootz.__file__)").decode()).is_relative_to(sources)
    return run


@pytest.fixture(scope="session")
def in_release(tmp_path_factory):
    """Runs Python in this folder with the released wootz, and gives the bytes that it printed.

    Ops go to the reference backend, which compiles nothing and gives the results that the release defined.
    """
    return _from_history(RELEASE, tmp_path_factory)


@pytest.fixture(scope="session")
def in_later_release(tmp_path_factory):
    """Does the same with the release after that."""
    return _from_history(LATER_RELEASE, tmp_path_factory)


def _from_history(commit, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git, to read the release")
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit[:7]}, which `git fetch --unshallow` brings into a shallow clone")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return _runner(folder / "src", "reference")


@pytest.fixture(scope="session")
def today():
    """Runs Python in this folder with today's wootz on the cpu backend, and gives the bytes that it printed."""
    return _runner(Path(wz.__file__).parents[1], "cpu")
