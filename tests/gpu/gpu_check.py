"""`make gpu-check`: all that needs a real GPU, with the results in one JSON file.

Each stage has its own processes and share of the time, so that no fault or delay in one costs another's results.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import wootz as wz
from wootz.dispatch.choice import BACKENDS

HERE = Path(__file__).parent
TESTS = ["kernels", "arrays", "graphs", "decoder"]
OWN_TESTS = {"cuda": ["cuda", "tensor_cores", "streams"], "webgpu": []}
# `wootz bench --device` has the other types, and torch.compile, which takes seconds for each case.
BENCH = ["--without", "torch.compile", "--type", "float16", "--type", "q4_0", "--rounds", "5"]
SECONDS = 465


def python(*arguments, deadline):
    """Its exit status, which is None if it ran out of time, and what it printed."""
    try:
        done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired as error:
        return None, error.stdout or b""
    return done.returncode, done.stdout


def tests(device, folder, deadline, *options):
    files, report = [HERE / f"test_{name}.py" for name in TESTS + OWN_TESTS[device]], folder / f"{device}.xml"
    others = " and ".join(f"not {other}" for other in OWN_TESTS if other != device)
    status, printed = python("-m", "pytest", f"--junitxml={report}", "-k", others, *files, *options, deadline=deadline)
    sys.stderr.buffer.write(printed)
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = {case.get("name"): [f"{note.tag}: {note.get('message')}" for note in case] or "passed" for case in cases}
    return {"status": status, "tests": outcomes}


def op_diff(device, folder, deadline, *ops):
    def check(op):
        status, printed = python("-m", "wootz", "check", "--backend", device, "--op", op, "--json", deadline=deadline)
        [report] = json.loads(printed)["reports"] if status in (0, 1) and printed else [{"op": op, "results": []}]
        return report | {
            "status": status,
            "results": [case for case in report["results"] if case["outcome"] != "passed"],
        }

    slowest_first = sorted(ops or BACKENDS[device].ops, key=lambda op: op not in ("linear", "attention"))
    with ThreadPoolExecutor(4) as pool:  # most of the time goes to compiling, and to the float64 reference
        reports = list(pool.map(check, slowest_first))
    return {"status": next((report["status"] for report in reports if report["status"] != 0), 0), "reports": reports}


def benchmark(device, folder, deadline, *options):
    saved = folder / f"{device}.json"
    status, printed = python(
        "-m", "wootz", "bench", "--device", device, "--save", saved, *BENCH, *options, deadline=deadline
    )
    sys.stderr.buffer.write(printed)
    return {"status": status, "run": json.loads(saved.read_text()) if saved.exists() else None}


def gpus():
    """The backends that have real hardware here."""
    found = [info.name for info in wz.backends() if info.name in OWN_TESTS and info.available]
    return [name for name in found if "in software" not in BACKENDS[name].describe().get("webgpu adapter", "")]


def main(path, devices, stages):
    """Gives the exit status."""
    if not devices:
        reasons = "; ".join(f"{i.name}: {i.reason or 'only in software'}" for i in wz.backends() if i.name in OWN_TESTS)
        print(f"gpu-check needs a GPU ({reasons})", file=sys.stderr)
        return 1
    results, end = {device: {} for device in devices}, time.monotonic() + SECONDS
    work = [(device, *stage) for device in devices for stage in stages.items()]
    with tempfile.TemporaryDirectory() as folder:
        for done, (device, stage, options) in enumerate(work):
            start = time.monotonic()
            result = stage(device, Path(folder), start + (end - start) / (len(work) - done), *options)
            results[device][stage.__name__] = result | {"seconds": round(time.monotonic() - start)}
            Path(path).write_text(json.dumps(results, indent=1))
    statuses = {(device, name): result["status"] for device in devices for name, result in results[device].items()}
    for (device, name), status in statuses.items():
        print(f"{device}, {name}: { {0: 'passed', None: 'OUT OF TIME'}.get(status, 'FAILED') }")
    return int(any(status != 0 for status in statuses.values()))


if __name__ == "__main__":
    chosen = [name for name in gpus() if name in sys.argv[2:] or not sys.argv[2:]]
    sys.exit(main(sys.argv[1], chosen, {tests: [], op_diff: [], benchmark: []}))
