"""`wootz info`: what this installation can run, as a bug report needs it."""

import platform

import wootz as wz
from wootz.core import cache
from wootz.core.host import processor
from wootz.core.op import OPS, Backend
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
    for backend in wz.backends():
        state = (
            f"available, {_ops_of(BACKENDS[backend.name])}" if backend.available else f"not available: {backend.reason}"
        )
        lines[f"backend {backend.name}"] = state
        lines |= BACKENDS[backend.name].describe() if backend.available else {}
    width = max(map(len, lines))
    for label, value in lines.items():
        print(f"{label:{width}}  {value}")


def _ops_of(backend: Backend) -> str:
    if len(backend.ops) == len(OPS):
        return f"all {len(OPS)} ops"
    if not backend.gaps:
        return ", ".join(sorted(backend.ops))
    gaps = (f"lacks {op}: {reason}" for op, reason in backend.gaps.items())
    return "; ".join([f"{len(backend.ops)} of {len(OPS)} ops", *gaps])
