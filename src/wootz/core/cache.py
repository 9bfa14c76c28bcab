"""The kernel cache keeps compiled kernels on disk.

It is disposable: whatever goes wrong with it costs only a compile.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_listeners: list[Callable[[str], None]] = []


def folder() -> Path:
    if chosen := os.environ.get("WOOTZ_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "wootz")


def fetch(name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """Returns the bytes stored under `key`, or else those of `build()`. The key must name all that they depend on."""
    path = folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == _digest(key, code):
            return code
    for listener in _listeners:
        listener(name)
    code = build()
    with contextlib.suppress(OSError):
        _write_atomically(path, _digest(key, code) + code)
    return code


@contextlib.contextmanager
def on_compile(listener: Callable[[str], None]) -> Iterator[None]:
    """Calls `listener(name)` before each compile within the block, to show progress."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # `tempfile` would make the file private, and one user may fill a cache for others. This way the umask decides.
    draft = path.with_name(f".draft-{os.urandom(16).hex()}")
    try:
        with open(draft, "xb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
