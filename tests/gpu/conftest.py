"""These tests run on a GPU where there is one. Else CUDA runs on the emulator, and WebGPU on a software adapter.

All are in the slow tier, without a marker of their own.
"""

import shutil
import zlib

import pytest
from gpu import samples

import wootz as wz
from wootz.backends.cuda.program import Kernel, Launch, Program, Traits
from wootz.core.device import open_device
from wootz.core.spec import Spec
from wootz.dispatch.state import plans


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)


def _has_gpu():
    return next(info.available for info in wz.backends() if info.name == "cuda")


@pytest.fixture(scope="module")
def is_emulated():
    pytest.importorskip("cuda.bindings", reason="needs NVIDIA's bindings, which wootz[test-slow] installs on Linux")
    if _has_gpu():
        yield False
        return
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    from gpu import emulator

    with emulator.installed():
        yield True


@pytest.fixture
def webgpu(monkeypatch):
    if reason := next(info.reason for info in wz.backends() if info.name == "webgpu"):
        pytest.skip(reason)
    monkeypatch.setattr(samples, "DEVICE", "webgpu")
    return open_device("webgpu")


@pytest.fixture(params=["cuda", "webgpu"])
def device(request):
    request.getfixturevalue("is_emulated" if request.param == "cuda" else "webgpu")
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return samples.save_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture
def emulator(is_emulated):
    """For a test that counts the driver's calls, or makes a kernel fault."""
    if not is_emulated:
        pytest.skip("runs on the emulator, and a real driver is loaded")
    from gpu import emulator

    return emulator


@pytest.fixture
def turing(monkeypatch):
    """Plans calls as for a GPU without tensor cores."""
    monkeypatch.setattr(Traits, "has_tensor_cores", False)
    plans.clear()
    yield
    plans.clear()


@pytest.fixture
def hopper(is_emulated, monkeypatch):
    """Runs calls on compute capability 9.0."""
    device = open_device("cuda")
    if not is_emulated:
        if device.traits.architecture != 90:
            pytest.skip("this GPU is of another kind")
        yield
        return
    from gpu import emulator

    monkeypatch.setattr(device, "traits", device.traits._replace(architecture=90))
    emulator.library().emulator_be_hopper(True)
    plans.clear()
    yield
    plans.clear()
    emulator.library().emulator_be_hopper(False)


@pytest.fixture
def ampere(is_emulated, monkeypatch):
    """Plans calls as for a GPU with tensor cores that is not of compute capability 9.0."""
    monkeypatch.setattr(Traits, "has_warpgroups", False)
    plans.clear()
    yield
    plans.clear()


@pytest.fixture
def launched(is_emulated, monkeypatch):
    """The kernels that are loaded for the calls made from now on."""
    kernels, device = [], open_device("cuda")
    load = device.function
    monkeypatch.setattr(device, "function", lambda kernel, shared: kernels.append(kernel) or load(kernel, shared))
    plans.clear()
    return kernels


@pytest.fixture
def probe(is_emulated, monkeypatch):
    """Runs the body of a kernel on `x`, a pointer to a copy of these values, and gives them back."""
    from wootz.backends.cuda import compiler
    from wootz.backends.cuda.launches import Executable

    def probe(body, values, grid=(1, 1), block=(32, 1), shared=0, padding=0):
        source = f"""
            #include <hopper_ptx.cuh>
            #include "fragments.cuh"
            struct Padding {{ i64 words[{padding + 1}]; }};
            __global__ void probe({"float" if values.dtype == "f" else "u32"}* x, Padding) {{
                const int t = threadIdx.x;
                {body}
            }}"""
        name = f"probe{zlib.crc32(source.encode())}"
        monkeypatch.setitem(compiler._sources(), f"{name}.cu".encode(), source.encode())
        x, device = wz.to_device(values, "cuda"), open_device("cuda")
        program, arguments = Program(device.traits), (Spec.dense(x.shape, x.dtype, 0), (0,) * (padding + 1))
        program.add(Launch(Kernel(name, "probe"), grid, block, arguments, shared))
        Executable(program, device)((x,))
        return wz.to_numpy(x)

    compiler._fingerprint()  # of the shipped sources alone
    return probe


@pytest.fixture(params=["torch", "cupy"])
def library(request, is_emulated, monkeypatch):
    from gpu import libraries

    if is_emulated:
        return libraries.STAND_INS[request.param](monkeypatch)
    return libraries.REAL[request.param](pytest.importorskip(request.param))
