"""Whatever floating-point mode the caller has set, results keep their bits and the mode stays."""

import ctypes
import ctypes.util
import platform

import numpy as np

import wootz as wz

libm, is_x86 = ctypes.CDLL(ctypes.util.find_library("m") or "libm.so.6"), platform.machine() == "x86_64"
x = np.random.default_rng(0).standard_normal((256, 1024), np.float32) * np.float32(1e-20)
expected, tiny, one = x * x, np.float32(1e-40), np.float32(1)


def mode():
    return bool(tiny * one == 0), bool(one + np.float32(1e-10) > one)


def set_flushing():
    environment = (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    # Where fenv_t has MXCSR, or FPCR.
    place = (7 if platform.system() == "Linux" else 1) if is_x86 else 0 if platform.system() == "Linux" else 2
    environment[place] |= 0x8040 if is_x86 else 1 << 24
    libm.fesetenv(environment)


wz.set_num_threads(1)
wz.mul(x, x)
assert mode() == (False, False)
libm.fesetround(0x800 if is_x86 else 0x400000)  # upward
set_flushing()
for threads in (1, 4):  # the workers start in that mode
    wz.set_num_threads(threads)
    for _ in range(20):
        assert wz.mul(x, x).tobytes() == expected.tobytes()
        assert mode() == (True, True)
print("untouched")
