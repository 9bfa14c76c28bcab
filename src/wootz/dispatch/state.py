"""What the current thread's `use_backend` and `capture` blocks have set."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

Chain = str | tuple[str, ...] | None  # one strict name, names to try in order, or the default


def _from_environment() -> Chain:
    names = tuple(os.environ.get("WOOTZ_BACKEND", "").replace(",", " ").split())
    return names[0] if len(names) == 1 else names or None


class _State(threading.local):
    chain: Chain = _from_environment()
    # Set by `capture` and `explain`: takes the place of running a call, with the arguments of `calls.run`.
    intercept: Callable[..., Any] | None = None
    is_capturing = False


state = _State()
plans: dict[Hashable, Any] = {}  # by signature, for all threads


def refuse_in_capture(name: str) -> None:
    if state.is_capturing:
        raise RuntimeError(f"{name}: not allowed inside capture(), which only records ops")
