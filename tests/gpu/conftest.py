"""These tests run on a GPU where there is one, and else on the emulator."""

import shutil

import pytest

import wootz as wz


def _has_gpu():
    return next(info.available for info in wz.backends() if info.name == "cuda")


@pytest.fixture(scope="module")
def is_emulated():
    pytest.importorskip("cuda.bindings", reason="NVIDIA's bindings exist only for Linux and Windows")
    if _has_gpu():
        yield False
        return
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    from gpu import emulator

    with emulator.installed():
        yield True


@pytest.fixture
def emulator(is_emulated):
    """For a test that counts the driver's calls, or makes a kernel fault."""
    if not is_emulated:
        pytest.skip("runs on the emulator, and a real driver is loaded")
    from gpu import emulator

    return emulator


@pytest.fixture(params=["torch", "cupy"])
def library(request, is_emulated, monkeypatch):
    from gpu import libraries

    if is_emulated:
        return libraries.STAND_INS[request.param](monkeypatch)
    return libraries.REAL[request.param](pytest.importorskip(request.param))
