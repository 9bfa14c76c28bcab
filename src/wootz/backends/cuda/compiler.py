"""This module turns a kernel's name into machine code, through NVRTC and the kernel cache. It needs no driver."""

import functools
import hashlib
import threading
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from wootz.backends.cuda.program import Kernel
from wootz.core import cache
from wootz.core.errors import BackendError

SOURCES = Path(__file__).with_name("kernels")
# No fast math and no flushing: the defaults are IEEE's. Every function without a qualifier is a device function.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
_compiling = threading.Lock()  # NVRTC 13.5 crashes when two threads make a process's first compiles at once


class Binary(NamedTuple):
    symbol: bytes
    code: bytes


def binary(kernel: Kernel, architecture: int) -> Binary:
    """Returns the kernel's code for a compute capability such as 90."""

    def build() -> bytes:
        compiled = Compilation(kernel, architecture)
        return compiled.symbol + b"\0" + (compiled.cubin or compiled.ptx)

    key = f"{_fingerprint()} {kernel} {architecture}"
    symbol, _, code = cache.fetch(f"cuda-{kernel.name}", key, build).partition(b"\0")
    return Binary(symbol, code)


class Compilation:
    """This compiles one variant of one kernel.

    For a GPU newer than NVRTC there is only PTX, which the driver finishes.
    """

    def __init__(self, kernel: Kernel, architecture: int) -> None:
        known = _checked(nvrtc.nvrtcGetSupportedArchs())
        older = max(candidate for candidate in known if candidate <= architecture)
        target = f"sm_{architecture}" if older == architecture else f"compute_{older}"
        if architecture == 90:
            target += "a"  # with the instructions that no later GPU has
        flags = [flag.encode() for flag in (*_OPTIONS, f"--gpu-architecture={target}")]
        if nvrtc.nvrtcVersion()[1:] >= (12, 9):
            flags.append(b"--no-cache")  # we have our own, and for the driver's NVRTC would load and start the driver
        names = [name for name in _sources() if name.endswith(b".cuh")]
        file, expression = f"{kernel.file}.cu".encode(), str(kernel).encode()
        headers = [_sources()[name] for name in names]
        program = _checked(nvrtc.nvrtcCreateProgram(_sources()[file], file, len(names), headers, names))
        try:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression))
            with _compiling:
                [status] = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
            self.log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise BackendError(f"NVRTC could not compile {kernel} for {target} ({status.name}):\n{self.log}")
            self.symbol: bytes = _checked(nvrtc.nvrtcGetLoweredName(program, expression))
            self.ptx = _read(program, "PTX")
            self.cubin = _read(program, "CUBIN") if older == architecture else b""
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _sources() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}


@functools.cache
def _fingerprint() -> str:
    return hashlib.sha256(repr((_sources(), _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()


def _read(program: Any, what: str) -> bytes:
    buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise BackendError(f"NVRTC reports {returned[0].name}")
    return returned[-1]
