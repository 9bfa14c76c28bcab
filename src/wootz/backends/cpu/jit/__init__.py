"""The tile compiler turns Python functions into machine code.

Kernels mix two kinds of function, which can call each other:

- A `@routine` is compiled by Numba. Its loops and branches happen at run time.
- A `@traced` function, or any method of a `Record`, runs at compile time and emits the instructions that its
  tiles' operators stand for. Its loops unroll, and its branches choose what to emit.

Each module imports only those before it: `places`, `mistakes`, `tracing`, `problems`, `tile`, `strict`, `bridge`,
and then `routines` and `native`.
"""

from wootz.backends.cpu.jit.routines import routine
from wootz.backends.cpu.jit.tracing import Record, traced

__all__ = ["Record", "routine", "traced"]
