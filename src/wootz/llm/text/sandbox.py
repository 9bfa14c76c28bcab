"""Runs what comes with a model, such as its chat template, in a process that has limits on time and memory.

One process starts at the first need and is kept. Threads take turns with it, and a forked child starts its own.
"""

import atexit
import contextlib
import dataclasses
import errno
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_COPIES = 32  # bytes of memory for each byte of a job: as Python's objects, JSON takes up to ten times its size
_LARGE_JOB = 2**20  # bytes. The process ends after a larger one, which gives its memory back.
# The program's folders go after the standard library, so that its own `resource.py`, say, hides nothing.
_LAUNCHER = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


class CannotStartError(OSError):
    """This program cannot start a Python. No job has been sent, so none can have caused that."""


def run(job: str, arguments: Mapping[str, Any], *, seconds: float, memory: int | None = None) -> str:
    """Calls a function of `sandbox_process`. Its failure is a ValueError; that of the process itself an OSError.

    It gets `seconds` of the processor's time, and `memory` bytes beyond room for copies of its arguments.
    """
    text = json.dumps(arguments, ensure_ascii=False, skipkeys=True, default=_as_json).encode(errors="surrogatepass")
    if memory is not None:
        memory += _COPIES * len(text)
    head = json.dumps({"job": job, "seconds": seconds, "memory": memory}).encode()
    reply = _sandbox.exchange(head, text)
    if isinstance(reply, bytes):
        answer = json.loads(reply)
        if "error" in answer:
            raise ValueError(answer["error"])
        return answer["text"]
    if reply == -signal.SIGPROF:
        raise ValueError(f"it ran for more than {seconds:g} seconds")
    if reply == errno.ENOMEM:
        raise ValueError(f"it needed more than {memory // 2**20} MiB of memory" if memory else "it ran out of memory")
    if reply < 0:
        raise ValueError(f"its process ended: {signal.strsignal(-reply)}")
    raise OSError(f"the sandbox for a model's template and tokenizer, {sys.executable}, ended with status {reply}")


def _as_json(value: object) -> object:
    """A message may carry any object under keys of its own, such as a tool call from an API's client."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if callable(dump := getattr(value, "model_dump", None)):  # pydantic's
        return dump()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    fields = {name: field for name, field in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return fields or str(value)


class _Sandbox:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False  # not during an exchange, so that an interrupted one never leaves its reply to the next

    def exchange(self, *lines: bytes) -> bytes | int:
        """Gives the line that answers these, or the exit status of a process that gave none."""
        with self.lock:
            try:
                return self._exchange(lines)
            finally:
                if not self._is_ready:
                    self.stop()

    def _exchange(self, lines: tuple[bytes, ...]) -> bytes | int:
        if not (self._is_ready and self._process and self._process.poll() is None):
            self.stop()
            self._start()
        assert self._process
        self._is_ready, process = False, self._process
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):  # its exit status will tell why
            for line in lines:
                process.stdin.writelines([line, b"\n"])
            process.stdin.flush()
        if not (reply := process.stdout.readline()).endswith(b"\n"):
            return process.wait()
        self._is_ready = sum(map(len, lines)) <= _LARGE_JOB
        return reply

    def _start(self) -> None:
        python = Path(sys.executable or "")
        # A frozen or embedding program names itself there, and would start over and over.
        if getattr(sys, "frozen", False) or not python.name.lower().startswith("python"):
            raise CannotStartError(f"{sys.executable} is not Python")
        folders = [os.path.abspath(folder) for folder in sys.path if folder]
        try:
            self._process = subprocess.Popen(
                [python, "-S", "-P", "-c", _LAUNCHER, Path(__file__).with_name("sandbox_process.py"), *folders],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=os.environ | {"PYTHONPATH": ""},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        except OSError as error:
            raise CannotStartError(str(error)) from None
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise CannotStartError(f"{python} ended with status {self._process.wait()}")

    def stop(self) -> None:
        self._is_ready = False
        if self._process:
            # Leaving the block closes the pipes and waits. In a forked child `kill` finds no child, and spares it.
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None

    def after_fork_in_parent(self) -> None:
        with contextlib.suppress(RuntimeError):  # a fork that began before this module's import never took the lock
            self.lock.release()

    def after_fork_in_child(self) -> None:
        """Lets go of the parent's process, which has to see the end of its input when the parent ends."""
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.stop()


_sandbox = _Sandbox()
atexit.register(_sandbox.stop)
# A fork waits for its turn too: a child must not inherit pipes that are half opened or half written.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_sandbox.lock.acquire,
        after_in_parent=_sandbox.after_fork_in_parent,
        after_in_child=_sandbox.after_fork_in_child,
    )
