"""`make gpu-check`: all that needs a real GPU, with the results in one JSON file.

The work is cut into jobs, each in a process of its own (`gpu_jobs.py`), as many at once as there are cores. A job
reports each of its items as it starts and ends. If one hangs or breaks its process, a new process takes the others.
"""

import argparse
import collections
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import wootz as wz
from wootz.core.sizes import ceil_div
from wootz.dispatch.choice import BACKENDS
from wootz.testing.runner import Selection

HERE = Path(__file__).parent
TESTS = {
    "cuda": [
        "graphs",
        "decoder",
        "streams",
        "arrays",
        "kernels",
        "cuda",
        "fusion",
        "tensor_cores",
        "attention",
        "products",
    ],
    "webgpu": ["graphs", "decoder", "arrays", "kernels"],
}
STAGES = ("first", "tests", "checker", "benchmark")
BENCHMARK_SHARE = 0.4  # of the time, which the other stages have to leave
CASES_IN_A_JOB = 150
GOOD = ("passed", "declined", "unavailable", "skipped")


class Job(NamedTuple):
    device: str
    stage: str
    kind: str  # a function of gpu_jobs.py
    arguments: tuple

    def __str__(self):
        return f"{self.kind} {self.arguments[0]}"


def jobs_of(device, stage, options):
    if stage == "tests":
        files = [HERE / f"test_{name}.py" for name in options.test or TESTS[device]]
        return [Job(device, stage, "tests", (str(file), options.k)) for file in files]
    if stage == "benchmark":
        filters = {"op": options.op, "rows": options.rows, "type": options.type}
        return [Job(device, stage, "benchmark", (str(options.path.with_suffix(f".{device}.json")), filters))]
    jobs = []
    for op in options.op or BACKENDS[device].ops:
        # The first stage has one small case of each kind: the broadest look that costs little.
        firsts = {name.partition("/")[0]: name for name in Selection(small=True).names(op)[::-1]}.values()
        names = [name for name in Selection(small=options.small).names(op) if (name in firsts) == (stage == "first")]
        count = ceil_div(len(names), CASES_IN_A_JOB)
        jobs += [(share, Job(device, stage, "cases", (op, names[share::count]))) for share in range(count)]
    return [job for _, job in sorted(jobs, key=lambda pair: pair[0])]  # every op before any has a second turn


class Results:
    """The results by device, stage and item. The file is whole at any moment, and at most a second old."""

    def __init__(self, path):
        self.path, self._lock, self._written = path, threading.Lock(), 0
        self.items = collections.defaultdict(lambda: collections.defaultdict(dict))

    def add(self, job, name, result):
        with self._lock:
            self.items[job.device][job.stage][name] = result
            if result["outcome"] not in GOOD:
                print(f"{job.device} {name}: {result['outcome']}: {result.get('reason', '')[:600]}", flush=True)
        if time.monotonic() - self._written > 1:
            self.write()

    def write(self):
        with self._lock:
            (draft := self.path.with_suffix(".part")).write_text(json.dumps(self.items, indent=1))
            draft.replace(self.path)
            self._written = time.monotonic()

    def counts(self):
        return {
            f"{device}, {stage}": collections.Counter(item["outcome"] for item in items.values())
            for device, stages in self.items.items()
            for stage, items in stages.items()
        }


def run(job, results, deadline, patience):
    """Runs the job in as many processes as it takes."""
    done = []
    while time.monotonic() < deadline:
        last, status = _attempt(job, done, results, lambda: min(patience, deadline - time.monotonic()))
        if status == 0 and last is None:
            return
        if time.monotonic() >= deadline:
            break
        if last is not None:
            outcome = "hung" if status == -signal.SIGKILL else "crashed"
            results.add(job, last or str(job), {"outcome": outcome, "reason": f"its process ended with {status}"})
            if not last:  # between items, so that another process would fare no better
                return
            done.append(last)
    results.add(job, f"{job}, {id(job):x}", {"outcome": "out of time", "reason": f"after {len(done)} items"})


def _attempt(job, done, results, seconds):
    """Runs one process, which is killed if it is silent for `seconds()`. Returns its status and the unfinished item.

    That is None if the process has said that it ends, and empty if it ended between items.
    """
    paths = [str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths)}
    if job.kind != "benchmark":  # the jobs fill the cores
        variables |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "WOOTZ_NUM_THREADS"), "1")
    command = [sys.executable, "-m", "gpu.gpu_jobs", json.dumps([job.kind, job.device, done, *job.arguments])]
    last = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        while True:
            (watchdog := threading.Timer(seconds(), process.kill)).start()
            line = process.stdout.readline()
            watchdog.cancel()
            if not line.endswith(b"\n"):
                return last, process.wait()
            last, result = json.loads(line)
            if result:
                results.add(job, last, result)
                done.append(last)
                last = ""


def gpus():
    """Returns the backends that have real hardware here."""
    found = [info.name for info in wz.backends() if info.name in TESTS and info.available]
    return [name for name in found if "in software" not in BACKENDS[name].describe().get("webgpu adapter", "")]


def check(devices, options):
    """Returns the exit status."""
    results, end = Results(options.path), time.monotonic() + options.seconds
    stages = [stage for stage in STAGES if stage in (options.stage or STAGES)]
    jobs = [job for stage in stages for device in devices for job in jobs_of(device, stage, options)]
    timed = [job for job in jobs if job.kind == "benchmark"]
    deadline = end - (BENCHMARK_SHARE * options.seconds if timed else 0)
    with ThreadPoolExecutor(options.processes) as pool:
        list(pool.map(lambda job: run(job, results, deadline, options.patience), jobs[: len(jobs) - len(timed)]))
    for left, job in zip(range(len(timed), 0, -1), timed, strict=True):  # alone, and each with its share of the time
        run(job, results, time.monotonic() + (end - time.monotonic()) / left, options.patience)
    results.write()
    for title, counts in results.counts().items():
        print(f"{title}: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    outcomes = {outcome for counts in results.counts().values() for outcome in counts}
    return int("passed" not in outcomes or not outcomes <= set(GOOD))


def parse(words):
    parser = argparse.ArgumentParser(description="Check and time wootz on this machine's GPUs. Filters may repeat.")
    parser.add_argument("path", type=Path, help="the results; a benchmark's run is saved beside them")
    parser.add_argument("device", nargs="?", choices=list(TESTS), help="only this backend")
    parser.add_argument("--stage", action="append", choices=STAGES, help="only this stage")
    parser.add_argument("--op", action="append", default=[], help="only this op, in the checker and the benchmark")
    parser.add_argument("--small", action="store_true", help="only the checker's small cases")
    parser.add_argument("--test", action="append", help="only this file of tests, such as graphs")
    parser.add_argument("-k", default="", help="only the tests that pytest's -k keeps")
    parser.add_argument("--rows", action="append", default=[], type=int, help="time only so many rows")
    parser.add_argument("--type", action="append", default=[], help="time this type (default: float16 and q4_0)")
    parser.add_argument("--seconds", type=float, default=465, help="the time for all")
    parser.add_argument("--patience", type=float, default=90, help="the seconds after which an item has hung")
    parser.add_argument("--processes", type=int, default=wz.get_num_threads(), help="jobs at once")
    return parser.parse_args(words)


if __name__ == "__main__":
    options = parse(sys.argv[1:])
    if not (chosen := [name for name in gpus() if options.device in (None, name)]):
        reasons = "; ".join(f"{i.name}: {i.reason or 'only in software'}" for i in wz.backends() if i.name in TESTS)
        sys.exit(f"gpu-check needs a GPU ({reasons})")
    sys.exit(check(chosen, options))
