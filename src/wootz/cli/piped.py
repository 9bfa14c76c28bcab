"""The text that another program pipes to a command."""

import errno
import select
import sys

from wootz.cli.terminal import notice

MAX_BYTES = 2**26  # eight for each token of the longest context


def piped_text(patience: float | None) -> str:
    """Gives all of stdin but its last newline, or nothing if it stays silent for `patience` seconds.

    A script often inherits a stdin that is open and that nobody writes to. With no `patience`, it waits for ever.
    """
    stdin = sys.stdin
    if stdin is None or not stdin.readable():
        return ""
    if patience is not None and (stdin.isatty() or not _speaks_within(patience)):
        return ""
    try:
        data = getattr(stdin, "buffer", stdin).read(MAX_BYTES + 1)  # a StringIO has no buffer
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves a stdin that is open only for writing
            return ""
        raise
    if len(data) > MAX_BYTES:
        raise ValueError(f"stdin: needs to hold at most {MAX_BYTES // 2**20} MiB, got more")
    try:
        text = data if isinstance(data, str) else data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"stdin: is not valid UTF-8: {error.reason} at byte {error.start}") from None
    return text.replace("\r\n", "\n").removesuffix("\n")


def is_partly_read() -> bool:
    """Tells whether stdin is a file that another program is going through, as a shell's `while read` does."""
    return sys.stdin is not None and sys.stdin.seekable() and sys.stdin.tell() > 0


def _speaks_within(seconds: float) -> bool:
    """Waits for input, or for its end."""
    if sys.stdin.seekable() or select.select([sys.stdin], [], [], seconds)[0]:
        return True
    notice(f"nothing came on stdin in {seconds:g} seconds: --stdin waits for it, and --no-stdin does not look")
    return False
