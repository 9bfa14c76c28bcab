"""Refusing what cannot fit. The system would grant it, and kill the process once it is written."""

from wootz.core.host import usable_memory


def require_memory(what: str, nbytes: int) -> None:
    if nbytes > usable_memory():
        needed, usable = nbytes / 2**20, usable_memory() / 2**20
        raise MemoryError(f"{what} needs {needed:,.0f} MiB of memory, and this process may use {usable:,.0f}")
