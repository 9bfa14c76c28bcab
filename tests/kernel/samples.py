"""Small custom ops, as the text of a user's file or notebook."""

import linecache
import textwrap

HEADER = """
import math
import numpy as np
import wootz as wz
from wootz import kernel as wk

@wk.op(x="..., N", out="..., N")
def mine(x):
    return x

@mine.planner
def plan(program, x, out):
    program.launch(kernel, x.size // x.shape[-1], 4 * x.shape[-1], wk.rows(x), wk.rows(out))
"""


def kernel_of(*lines):
    """Returns a kernel that runs these lines for each tile, at row `r` and column `i`."""
    loops = "for r in range(first, last):\n        for i in range(0, x.width, wk.STEP):"
    body = textwrap.indent("\n".join(lines), " " * 12)
    return f"@wk.routine\ndef kernel(first, last, x, out):\n    {loops}\n{body}\n"


class Notebook(dict):
    """Runs cells in one namespace as IPython does: their text is in no file, but `linecache` has it."""

    def __init__(self, *cells):
        super().__init__(__name__="__main__")
        self.cells = 0
        self.run(HEADER, *cells)

    def run(self, *cells):
        for cell in cells:
            self.cells += 1
            name = f"<cell {self.cells}>"
            linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
            exec(compile(cell, name, "exec"), self)
