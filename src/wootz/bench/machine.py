"""The machine and software of a run, as its report states them."""

import datetime
import os
import platform
from collections.abc import Collection

import wootz as wz
from wootz.backends.cpu.isa import TARGET
from wootz.bench import limits, peers
from wootz.bench.results import ABSENT

_PEER_SETTINGS = ("OPENBLAS_", "OMP_", "GOMP_", "MKL_", "ONEDNN_", "ATEN_")


def describe(processor: str) -> dict[str, str]:
    cache = limits.cache_bytes()
    amx = "; has AMX, which peers may use and wootz does not" * TARGET.has("amx-tile")
    # These can weaken a peer, so a reader should know of them.
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_PEER_SETTINGS)]
    return {
        "date": datetime.date.today().isoformat(),
        "processor": f"{processor} ({TARGET.cpu}, {TARGET.path}{amx})",
        "last-level cache": f"{cache / 2**20:g} MiB" if cache else "unknown",
        "threads": str(wz.get_num_threads()),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "wootz": wz.__version__,
    } | ({"environment": " ".join(sorted(settings))} if settings else {})


def versions(chosen: Collection[str]) -> dict[str, str]:
    def state(peer: str) -> str:
        if peer not in chosen:
            return "left out"
        if not peers.is_installed(peer):
            return ABSENT
        if peer == peers.LLAMA:
            from wootz.bench.models import llama

            return f"llama-cpp-python {peers.version(peer)} ({llama.build()})"
        return peers.version(peer)

    return {peer: state(peer) for peer in peers.ALL}
