"""Runs checks in a child process, so that a kernel that kills its process fails one case."""

import faulthandler
import itertools
import multiprocessing
import os
import pkgutil
import signal
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import NamedTuple

import wootz as wz
from wootz.core import cache
from wootz.core.errors import USER_ERRORS, BackendError
from wootz.core.op import OPS
from wootz.testing import runner
from wootz.testing.report import Result
from wootz.testing.subjects import Arrays, Function, Named, Subject

MAX_CRASHES = 3  # per op, since each costs a new process


class NotFound(Exception):
    """A "module:function" that cannot be imported."""


class Started(NamedTuple):
    op: str
    case: str


class Finished(NamedTuple):
    op: str
    result: Result


class _DeviceLost(NamedTuple):
    """A fault on a GPU lasts as long as the process, so it counts as a crash."""

    reason: str


class Compiling(NamedTuple):
    kernel: str


Event = Started | Finished | Compiling


@dataclass(frozen=True)
class Job:
    """The cases of some ops, or else their calls in a model, on one implementation."""

    implementation: str  # a backend's name, or "module:function"
    ops: tuple[str, ...]
    arrays: Arrays
    selection: runner.Selection
    model: str | None = None
    quantize: str | None = None

    def cases(self) -> list[Started]:
        ops = () if self.model else self.ops
        return [Started(op, name) for op in ops for name in self.selection.names(op)]

    def command(self, op: str, case: str) -> str:
        words = ["--case", case, "--seed", str(self.selection.seed)]
        if self.model:
            words = ["--model", self.model, *(["--quantize", self.quantize] if self.quantize else [])]
        return runner.command(self.implementation, self.arrays, "--op", op, *words)


def run(job: Job) -> Iterator[Event]:
    """Yields what happens, as it happens. Each of the job's cases is Finished exactly once."""
    pending, crashes = job.cases(), Counter[str]()
    while crash := (yield from _supervise(job, pending)):
        (op, case), reason = crash
        yield Finished(op, Result(case, "failed", reason=reason, command=job.command(op, case)))
        if job.model:
            return
        del pending[: pending.index(Started(op, case)) + 1]
        crashes[op] += 1
        while crashes[op] == MAX_CRASHES and pending and pending[0].op == op:
            reason = f"not run, after {MAX_CRASHES} crashes"
            yield Finished(op, Result(pending.pop(0).case, "unavailable", reason=reason))
        if not pending:
            return


def _supervise(job: Job, cases: list[Started]) -> Generator[Event, None, tuple[Started, str] | None]:
    """Yields the events of one child process. If it dies, returns in which case and how."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(job, cases, theirs))
    child.start()
    theirs.close()
    current = None
    try:
        while (message := ours.recv()) is not None:
            if isinstance(message, Exception):
                raise message
            if isinstance(message, _DeviceLost) and current:
                return current, message.reason
            if not isinstance(message, Compiling):
                current = message if isinstance(message, Started) else None
            yield message
        return None
    except EOFError:
        child.join()
        code = child.exitcode or 0
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        if current is None:
            raise BackendError(f"the process that checks {job.implementation} {ending}, outside any case") from None
        return current, f"crashed: the process {ending}"
    finally:
        child.kill()
        child.join()
        ours.close()


def _work(job: Job, cases: list[Started], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    faulthandler.enable()
    os.dup2(2, 1)  # a kernel's prints stay out of the results
    sys.stdout = sys.stderr
    try:
        with cache.on_compile(lambda kernel: pipe.send(Compiling(kernel))):
            subjects = _subjects(job)
            if job.model:
                _check_model(job, job.model, subjects, pipe.send)
            for op, group in itertools.groupby(cases, lambda case: case.op):
                names = [case for _, case in group]
                results = runner.run(subjects[op], names, job.selection.seed)
                for name in names:
                    pipe.send(Started(op, name))
                    result = next(results)
                    if result.outcome == "failed" and not _devices_work():
                        return pipe.send(_DeviceLost(str(result.reason)))
                    pipe.send(Finished(op, result))
    except (*USER_ERRORS, BackendError, OSError, NotFound) as error:
        # A library's own subclass may not survive pickling.
        pipe.send(NotFound(str(error)) if isinstance(error, NotFound) else BackendError(str(error)))
    pipe.send(None)


def _devices_work() -> bool:
    try:
        wz.synchronize()
    except BackendError:
        return False
    return True


def _subjects(job: Job) -> dict[str, Subject]:
    if ":" not in job.implementation:
        return {op: Named(OPS[op], job.implementation, job.arrays) for op in job.ops}
    sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(job.implementation)
    except Exception as error:
        raise NotFound(f"cannot import {job.implementation}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise NotFound(f"{job.implementation} needs to be a function, got {type(function).__name__}")
    return {op: Function(OPS[op], function, job.arrays, job.implementation) for op in job.ops}


def _check_model(job: Job, source: str, subjects: dict[str, Subject], send: Callable[[Event], None]) -> None:
    from wootz.testing.model import walk

    def finish(op: str, result: Result) -> None:
        send(
            Finished(
                op,
                replace(result, command=job.command(op, result.case)) if result.outcome == "failed" else result,
            )
        )

    if reason := subjects[job.ops[0]].unavailable():
        for op in job.ops:
            finish(op, Result(source, "unavailable", reason=reason))
        return
    walk(wz.llm.load(source, quantize=job.quantize), subjects, lambda *call: send(Started(*call)), finish)
