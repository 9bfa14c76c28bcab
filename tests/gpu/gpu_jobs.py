"""One process of `gpu_check.py`. It prints a line of JSON as each item starts, and one with its result."""

import json
import os
import sys
from pathlib import Path

import wootz as wz

DEVICES = ("cuda", "webgpu")
AGAIN = 3  # the exit status that asks for a new process


class Reporter:
    def __init__(self, done):
        self.done, self._lines = set(done), os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever else prints, even native code, cannot come between the lines

    def say(self, name, result=None):
        print(json.dumps([name, result]), file=self._lines, flush=True)

    def end(self, name, outcome, **details):
        """A kernel's fault stays with the process, and would fail every later item."""
        self.say(name, {"outcome": outcome} | {key: value for key, value in details.items() if value})
        try:
            wz.synchronize()
        except wz.BackendError:
            self.say(None)
            os._exit(AGAIN)


def cases(reporter, device, op, names):
    for name in names:
        if (title := f"{op} {name}") not in reporter.done:
            reporter.say(title)
            [result] = wz.testing.check(op, device, case=name).results
            is_failed = result.outcome == "failed"
            reporter.end(title, result.outcome, reason=str(result) if is_failed else result.reason)


def tests(reporter, device, file, keywords):
    import pytest

    class Plugin:
        def pytest_collection_modifyitems(self, items):
            items[:] = [item for item in items if item.nodeid not in reporter.done]

        def pytest_collectreport(self, report):
            if report.failed:
                reporter.end(report.nodeid, "failed", reason=report.longreprtext)

        def pytest_runtest_logstart(self, nodeid):
            self.outcome, self.reason = "passed", ""
            reporter.say(nodeid)

        def pytest_runtest_logreport(self, report):
            if not report.passed:
                self.outcome, self.reason = report.outcome, report.longreprtext[-3000:]

        def pytest_runtest_logfinish(self, nodeid):
            reporter.end(nodeid, self.outcome, reason=self.reason)

    wanted = [f"not {other}" for other in DEVICES if other != device] + [f"({keywords})"] * bool(keywords)
    options = ["-p", "no:terminal", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"]
    status = pytest.main([file, "-k", " and ".join(wanted), *options], plugins=[Plugin()])
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        sys.exit(status)


def benchmark(reporter, device, path, filters):
    from wootz.bench import machine, suite, tables
    from wootz.bench.results import Run

    # `wootz bench --device` has the other types, and torch.compile, which takes seconds for each case.
    filters["type"] = filters["type"] or ["float16", "q4_0"]
    selection = suite.Selection(**filters, without=["torch.compile"], rounds=5, device=device)
    run = Run(machine.describe(device), machine.versions(selection.peers), str(selection))
    run = Run.load(Path(path)) if reporter.done and Path(path).exists() else run
    # Only a graph shows a kernel's own time, so those come first.
    for task in sorted(suite.tasks(selection), key=lambda task: "graph" not in task.title):
        if task.title not in reporter.done:
            reporter.say(task.title)
            [measurement] = task.run()
            run.measurements.append(measurement)
            Path(path).write_text(run.as_json())
            print(tables.line(measurement), flush=True)
            reporter.end(task.title, "failed" if measurement.fault else "passed", reason=measurement.fault)
    run.finished = True
    Path(path).write_text(run.as_json())
    print(tables.summary(run), flush=True)


if __name__ == "__main__":
    kind, device, done, *arguments = json.loads(sys.argv[1])
    reporter = Reporter(done)
    {"cases": cases, "tests": tests, "benchmark": benchmark}[kind](reporter, device, *arguments)
    reporter.say(None)
