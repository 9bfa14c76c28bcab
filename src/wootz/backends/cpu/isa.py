"""This module describes the processor that kernels are compiled for.

Only `simd` and `jit` know more of it than its sizes.
"""

import ctypes
import os
import sys
from dataclasses import dataclass
from typing import NamedTuple

import llvmlite.binding as llvm

_ARM = ("aarch64", "arm64")
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # Linux's


class Streaming(NamedTuple):
    """This is how one thread best reads a weight from memory."""

    streams: int
    ahead: int  # the bytes by which a quantized stream prefetches into the L1 cache, if any
    far_lines: int = 0  # the lines of each block that it prefetches much further ahead, into the L2 cache
    far: int = 24576  # by so many bytes


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"
    forced_lanes: int = 0  # for tests: wider vectors than the processor's, which LLVM splits

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def path(self) -> str:
        if self.triple.startswith(_ARM):
            return "neon"
        if all(map(self.has, ("avx2", "fma", "f16c"))):
            return "avx512" if all(map(self.has, ("avx512f", "avx512bw", "avx512vl"))) else "avx2"
        return "portable"

    @property
    def register_lanes(self) -> int:
        return {"avx512": 16, "avx2": 8}.get(self.path, 4)

    @property
    def lanes(self) -> int:
        """A vector holds so many float32 values."""
        return self.forced_lanes or self.register_lanes

    @property
    def registers(self) -> int:
        return 32 if self.path in ("avx512", "neon") or self.forced_lanes == 16 else 16

    @property
    def multiplies_pairs(self) -> bool:
        """Tells whether `vdpbf16ps` outruns two multiply-adds. Only AMD's has been seen to."""
        return self.path == "avx512" and self.has("avx512bf16") and self.cpu.startswith("znver")

    @property
    def folds_broadcasts(self) -> bool:
        """Tells whether each int8 dot product can afford a load of its own. Zen 4 has two loads for each."""
        return self.path == "avx512" and self.has("avx512vnni") and self.cpu == "znver4"

    @property
    def streaming(self) -> Streaming:
        """Zen 4 and 5 are fastest on one stream. The others fetch further ahead for several, and with help."""
        if self.cpu == "znver4":
            return Streaming(1, 0, far_lines=1, far=8192)
        if self.cpu == "znver5":
            return Streaming(1, 4096)
        return Streaming(2, 2560) if self.lanes == 16 else Streaming(4, 640)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


def _host_features() -> str:
    if llvm.get_process_triple().startswith(_ARM):  # where LLVM does not report `sdot`. All of Apple's have it.
        has_dot = sys.platform == "darwin" or ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
        return "+neon," + ("+dotprod" if has_dot else "-dotprod")
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot detect them on every system
        return ""


def _chosen() -> Target:
    """Returns the host, unless Numba's variables name another processor."""
    cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu else _host_features()
    lanes = os.environ.get("WOOTZ_CPU_LANES", "")
    if lanes not in ("", "16"):
        raise ValueError(f"WOOTZ_CPU_LANES needs to be 16 or unset, got {lanes!r}")
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features, int(lanes or 0))


TARGET = _chosen()
LANES = TARGET.lanes
LINE = 64  # bytes in a cache line
