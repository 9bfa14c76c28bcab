"""What the commands share in writing to a terminal."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator

from wootz.core import cache

_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


def printable(text: str) -> str:
    """Drops control characters, with which a model or a file could command the terminal."""
    return text.translate(_CONTROLS)


def notice(message: str) -> None:
    """Tells the user something in one line, apart from the results."""
    print("wootz:", printable(" ".join(message.splitlines())), file=sys.stderr)


def notice_cut_off(max_tokens: int, new_tokens: int, max_context: int) -> None:
    cause = f"--max-tokens {max_tokens}" if new_tokens == max_tokens else f"the context of {max_context} tokens"
    notice(f"the answer was cut off by {cause}")


@contextlib.contextmanager
def compile_progress() -> Iterator[None]:
    """Within the block, name each kernel on stderr as it compiles: on a terminal, in one changing line."""
    numbers = itertools.count(1)
    with contextlib.ExitStack() as stack:
        status = None

        def show(kernel: str) -> None:
            nonlocal status
            line = f"Compiling kernel {next(numbers)} for this machine, only this once: {kernel}"
            if not sys.stderr.isatty():
                print(line, file=sys.stderr)
            elif status is None:
                from rich.console import Console

                status = stack.enter_context(Console(stderr=True).status(line))
            else:
                status.update(line)

        with cache.on_compile(show):
            yield


def write_anything() -> None:
    """Lets stdout replace the characters that its locale lacks, as a model may write any."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
