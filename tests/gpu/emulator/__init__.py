"""A stand-in for NVIDIA's driver that runs the shipped `.cu` files on the CPU. It proves logic, and never speed.

Everything in `wootz.backends.cuda` runs as it would on a GPU, except that g++ takes NVRTC's place.
"""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import nvidia
import pytest
import sharing

from wootz.backends import cuda
from wootz.backends.cuda import compiler, cublas, driver
from wootz.dispatch.choice import BACKENDS
from wootz.dispatch.state import plans

HERE = Path(__file__).parent
TOOLKIT = next(path for folder in nvidia.__path__ if (path := Path(folder, "cu13")).is_dir())
_COMMON = ["g++", "-std=c++17", "-shared", "-fPIC", "-march=native", "-fno-strict-aliasing", "-w", "-pipe"]
_MACHINE = [
    "-O3",
    "-U_FORTIFY_SOURCE",
    "-fno-semantic-interposition",
    f"-I{TOOLKIT}/include",
    "-Wl,-soname,libcuda.so.1",
]
_KERNEL = [
    *("-O1", "-nostdlib", "-fvisibility=hidden", "-fno-exceptions", "-fno-math-errno"),
    *("-fsanitize=thread,alignment", "-fno-sanitize-recover", "--param=tsan-instrument-func-entry-exit=0"),
    *(f"-I{HERE}", f"-I{compiler.SOURCES}", "-include", "language.h", "-xc++", "-"),
]
_folder = tempfile.TemporaryDirectory()
_devices = {}


@functools.cache
def _sources():
    """All that a build depends on, the processor that `-march=native` finds included."""
    target = subprocess.run(["g++", "-march=native", "-dM", "-E", "-xc++", "-"], input=b"", capture_output=True).stdout
    return str([target, *(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cuh")]))])


def _build(name, flags, source, key):
    def build():
        done = subprocess.run([*_COMMON, *flags, "-o", path], input=source, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return path.read_bytes()

    path = Path(tempfile.mkdtemp(dir=_folder.name), name)
    path.write_bytes(sharing.fetch("emulated", str([_COMMON, flags, source, key, _sources()]), build))
    return path


@functools.cache
def library():
    """Once it is loaded, the bindings find it by its name."""
    files = sorted(HERE.glob("*.cpp"))
    path = _build("libcuda.so.1", [*_MACHINE, *files], "", [file.read_bytes() for file in files])
    loaded = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    loaded.emulator_count.restype = ctypes.c_long
    return loaded


def binary(kernel, architecture):
    """In the place of `compiler.binary`."""
    source = compiler._sources()[f"{kernel.file}.cu".encode()].decode()
    headers = [path.read_bytes() for path in sorted(compiler.SOURCES.glob("*.cuh"))]
    path = _build("kernel.so", _KERNEL, f"{source}\nEXPORT_KERNEL(::{kernel})", headers)
    return compiler.Binary(b"", bytes(path) + b"\0")


def count(name):
    """Tells how many there have been of one of these:

    "driver calls", "launches", "graph launches", "kernels in graphs", "cuBLAS calls", "waits", "bytes to the host".
    """
    return library().emulator_count(name.encode())


@contextlib.contextmanager
def installed():
    """Outside the block, wootz goes on seeing no GPU."""
    assert BACKENDS["cuda"].unavailable(), "a real driver is loaded"
    library()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "_absence", driver.absence)
        patch.setattr(BACKENDS["cuda"], "_devices", _devices)
        patch.setattr(compiler, "binary", binary)
        patch.setattr(cublas, "is_installed", lambda: True)
        patch.setattr(cublas, "_library", library)
        try:
            yield
        finally:
            plans.clear()
