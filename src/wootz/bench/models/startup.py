"""The time from starting `wootz generate` to its first token."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import wootz as wz
from wootz.bench.models.subject import label
from wootz.bench.results import OURS, Measurement, Timing
from wootz.llm.loading.checkpoint import open_checkpoint

COLD, WARM = "first token with a cold kernel cache", "first token with a warm kernel cache"


def measure(source: str, rounds: int) -> Iterator[Measurement]:
    """One cold start, which fills the cache for the warm ones."""
    open_checkpoint(source)  # any download comes first
    with tempfile.TemporaryDirectory() as cache:
        seconds, progress = _first_token(source, cache)
        if "Compiling" in progress:
            yield Measurement("startup", COLD, label(source), times={OURS: Timing([seconds])})
        else:
            yield Measurement("startup", COLD, label(source), fault="it showed no progress")
        warm = Timing([_first_token(source, cache)[0] for _ in range(rounds)])
        yield Measurement("startup", WARM, label(source), times={OURS: warm})


def _first_token(source: str, cache: str) -> tuple[float, str]:
    """The seconds until the first byte on stdout, and all of stderr."""
    command = [sys.executable, "-m", "wootz", "generate", "Why is the sky blue?"]
    command += ["--model", source, "--max-tokens", "4"]
    environment = os.environ | {"WOOTZ_CACHE_DIR": cache, "WOOTZ_NUM_THREADS": str(wz.get_num_threads())}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        log.seek(0)
        messages = log.read()
    if process.returncode:
        last = messages.strip().rpartition("\n")[2]
        raise ValueError(f"wootz generate ended with status {process.returncode}: {last}")
    return seconds, messages
