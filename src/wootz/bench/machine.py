"""The machine and software of a run, as its report states them."""

import datetime
import os
import platform
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import wootz as wz
from wootz.backends.cpu.isa import TARGET
from wootz.bench import limits, peers
from wootz.bench.results import ABSENT, LEFT_OUT, Measurement
from wootz.core.device import kind_of
from wootz.core.host import processor
from wootz.dispatch.choice import BACKENDS

_PEER_SETTINGS = ("OPENBLAS_", "OMP_", "GOMP_", "MKL_", "ONEDNN_", "ATEN_")
_CPU_TIMES = Path("/proc/stat")
_CROWDED = 0.25  # of a core


def describe(device: str = "cpu") -> dict[str, str]:
    cache = limits.cache_bytes()
    amx = "; has AMX, which peers may use and wootz does not" * TARGET.has("amx-tile")
    # These can weaken a peer, so a reader should know of them.
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_PEER_SETTINGS)]
    return {
        "date": datetime.date.today().isoformat(),
        "processor": f"{processor()} ({TARGET.cpu}, {TARGET.path}{amx})",
        "last-level cache": f"{cache / 2**20:g} MiB" if cache else "unknown",
        "threads": str(wz.get_num_threads()),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "wootz": wz.__version__,
        **({} if device == "cpu" else {"device": device, **BACKENDS[kind_of(device)].describe()}),
    } | ({"environment": " ".join(sorted(settings))} if settings else {})


def watched(measurements: Iterable[Measurement]) -> Iterator[Measurement]:
    """Marks those made on a busy machine, where peers that wait for every thread lose far more than wootz."""
    if not _CPU_TIMES.exists():
        yield from measurements
        return
    spare = len(os.sched_getaffinity(0)) - wz.get_num_threads()
    start, before = time.monotonic(), _seconds_of_others()
    for measurement in measurements:
        now, after = time.monotonic(), _seconds_of_others()
        measurement.crowded = after - before > (max(0, spare) + _CROWDED) * max(0.2, now - start)
        yield measurement
        start, before = now, after


def _seconds_of_others() -> float:
    """The time that our cores have spent on other processes."""
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    lines = map(str.split, _CPU_TIMES.read_text().splitlines())
    ticks = sum(sum(map(int, words[1:4])) for words in lines if words[0] in cores)  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def versions(chosen: Collection[str]) -> dict[str, str]:
    def state(peer: str) -> str:
        if peer not in chosen:
            return LEFT_OUT
        if not peers.is_installed(peer):
            return ABSENT
        if peer == peers.LLAMA:
            from wootz.bench.models import llama

            return f"llama-cpp-python {peers.version(peer)} ({llama.build()})"
        return peers.version(peer)

    return {peer: state(peer) for peer in peers.ALL}
