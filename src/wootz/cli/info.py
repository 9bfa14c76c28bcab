"""`wootz info`: what this installation can run, as a bug report needs it."""

import platform

import wootz as wz
from wootz.core import cache
from wootz.core.host import processor
from wootz.dispatch.choice import BACKENDS


def info() -> None:
    """Show versions, the processor, and each backend with its ops."""
    from importlib.metadata import version

    from wootz.backends.cpu.isa import TARGET

    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba"))
    lines = {
        "wootz": wz.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}, {libraries}",
        "processor": processor(),
        "vectors": f"{TARGET.path}, {TARGET.lanes} lanes, compiled for {TARGET.cpu}",
        "threads": str(wz.get_num_threads()),
        "kernel cache": str(cache.folder()),
    }
    backends = wz.backends()
    ops = {op for backend in backends for op in backend.ops}
    for backend in backends:
        has = f"all {len(ops)} ops" if ops == set(backend.ops) else ", ".join(backend.ops)
        state = f"available, {has}" if backend.available else f"not available: {backend.reason}"
        lines[f"backend {backend.name}"] = state
        lines |= BACKENDS[backend.name].describe() if backend.available else {}
    width = max(map(len, lines))
    for label, value in lines.items():
        print(f"{label:{width}}  {value}")
