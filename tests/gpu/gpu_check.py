"""`make gpu-check`: all that needs a real GPU, with the results in one JSON file. Each stage has its own process."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import wootz as wz

HERE = Path(__file__).parent
TESTS = [str(HERE / f"test_{name}.py") for name in ("kernels", "tensor_cores", "arrays", "streams", "decoder")]
# `wootz bench --device cuda` has the other types, and torch.compile, which takes seconds for each case.
BENCH = ["--without", "torch.compile", "--type", "float16", "--type", "q4_0", "--type", "int4"]
SECONDS = 470


def python(*arguments, deadline):
    return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, timeout=deadline - time.monotonic())


def op_diff(folder, deadline, *options):
    done = python("-m", "wootz", "check", "--backend", "cuda", "--json", *options, deadline=deadline)
    reports = json.loads(done.stdout or "{}").get("reports", [])
    for report in reports:
        report["results"] = [result for result in report["results"] if result["outcome"] != "passed"]
    return {"passed": done.returncode == 0, "reports": reports}


def tests(folder, deadline, *options):
    done = python("-m", "pytest", "-q", f"--junitxml={folder / 'tests.xml'}", *options, deadline=deadline)
    sys.stderr.buffer.write(done.stdout)
    cases = ElementTree.parse(folder / "tests.xml").iter("testcase")
    outcomes = {case.get("name"): [f"{note.tag}: {note.get('message')}" for note in case] or "passed" for case in cases}
    return {"passed": done.returncode == 0, "tests": outcomes}


def benchmark(folder, deadline, *options):
    saved = folder / "bench.json"
    try:
        done = python("-m", "wootz", "bench", "--device", "cuda", "--save", saved, *options, deadline=deadline)
        sys.stderr.buffer.write(done.stdout)
    except subprocess.TimeoutExpired:
        done = None  # what it measured so far is saved
    return {"passed": bool(done and done.returncode == 0), "run": json.loads(saved.read_text())}


def main(path, stages):
    """Gives the exit status."""
    if reason := next(info.reason for info in wz.backends() if info.name == "cuda"):
        print(f"gpu-check needs a GPU: {reason}", file=sys.stderr)
        return 1
    results, deadline = {}, time.monotonic() + SECONDS
    with tempfile.TemporaryDirectory() as folder:
        for stage, options in stages.items():
            start = time.monotonic()
            try:
                result = stage(Path(folder), deadline, *options)
            except (subprocess.TimeoutExpired, OSError) as error:
                result = {"passed": False, "error": str(error)}
            results[stage.__name__] = result | {"seconds": round(time.monotonic() - start)}
            Path(path).write_text(json.dumps(results, indent=1))
    for name, result in results.items():
        print(f"{name}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s")
    return int(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], {op_diff: [], tests: TESTS, benchmark: BENCH}))
