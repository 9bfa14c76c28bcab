"""A mistake in a kernel gives a short error at the user's line, and the debug mode finds stray accesses."""

import re
import traceback

import numpy as np
import pytest
from kernel.samples import HEADER, Notebook, kernel_of

import wootz as wz
from wootz import kernel as wk

X = np.arange(3 * 70, dtype=np.float32).reshape(3, 70)
STORE = "out[r].store(i, x[r].load(i))"


def helper(decorator, line):
    return kernel_of("out[r].store(i, helper(x[r].load(i)))") + f"{decorator}\ndef helper(v):\n    {line}"


def planner(line):
    return kernel_of(STORE) + f"@mine.planner\ndef plan(program, x, out):\n    {line}  # here"


# Each is a cell, whose line with "# here" is at fault, and the message.
MISTAKES = [
    (kernel_of("out[r].store(i, x[r].lod(i))  # here"), "Row has no attribute 'lod'"),
    (kernel_of("out[r].store(i, x[r].load(i) * SCALE)  # here"), "name 'SCALE' is not defined"),
    (kernel_of("out[r].store(i, wk.erf(x[r].load(i)))  # here"), "AttributeError: .* has no attribute 'erf'"),
    (kernel_of("out[r].store(i, math.exp(x[r].load(i)))  # here"), r"exp does not take \(Tile\[1, \d+\] of float32\)"),
    (kernel_of("out[r].store(i, x[r].load(i) ** 2)  # here"), r"pow does not take \(Tile.*, int\)"),
    (kernel_of("if x[r].load(i) > 0:  # here", f"    {STORE}"), "a tile is neither true nor false: use `where`"),
    (kernel_of("out[r].store(i, (x[r].load(i) > 0) * 2)  # here"), "a comparison's result is not a number.*"),
    (kernel_of("x[r].store(i, 1.0)  # here"), "a kernel cannot store to an input"),
    (kernel_of("out[r][i] = 1.0  # here"), "a row has no items: use `store`"),
    (kernel_of("out[r].store(i / 2, 1.0)  # here"), "an index needs to be one integer, got float64"),
    (kernel_of("out[r, i].store(i, 1.0)  # here"), "an index needs to be one integer, got tuple"),
    (kernel_of("out[r].store(i, x[r])  # here"), "this needs a tile or a number, got Row"),
    (kernel_of("out[r].store(i, x[r].load(i, 8))  # here"), "shape needs to be a Shape, got int64"),
    (kernel_of("out[r].store(i, x[r].load(index=i))  # here"), "a routine passes arguments by position, got index="),
    (kernel_of("out[r].store(i, wk.zeros(wk.Shape(1, 8)))  # here"), "a Shape has to be a constant.*"),
    (kernel_of("out[r].store(i, x[r].integer(i))  # here"), "floats are read with `load` or `number`"),
    (kernel_of("assert i < 5  # here", STORE), "a routine cannot raise or assert: the planner can"),
    (kernel_of("try:", f"    {STORE}", "except Exception:  # here", "    pass"), "a routine cannot catch exceptions"),
    (
        kernel_of("return x[r].load(i)").replace("@wk.routine", "@wk.routine  # here"),
        "a routine needs to return a value on every path, or on none",
    ),
    (kernel_of("yield i  # here", STORE), "a routine cannot yield"),
    (kernel_of("for row in x:  # here", f"    {STORE}"), "a loop needs a range or a tuple, got Rows"),
    (kernel_of("out[r].store(i, 1j)  # here"), "a kernel passes on only numbers, .*, got complex128"),
    (kernel_of("print(i)  # here", STORE), "a routine cannot print.*"),
    (kernel_of("out[r].store(i, np.zeros(4)[0])  # here"), "a routine cannot allocate.*"),
    ("TABLE = np.ones(4)\n" + kernel_of("out[r].store(i, TABLE[r])  # here"), "a routine cannot use a NumPy array.*"),
    (kernel_of("out[r].store(i, wk.zeros(wk.STEP))  # here"), "shape needs to be a Shape, got int64"),
    (kernel_of("kernel(first, last, x, out)  # here"), "kernel cannot call itself"),
    (
        kernel_of("total = 0.0", "for _ in range(2):  # here", "    total += x[r].load(i)"),
        r"total needs one type, and gets both float64 and Tile\[1, \d+\] of float32",
    ),
    (
        "TWO = wk.Shape(1, 2)\n" + kernel_of("out[r].store(i, x[r].load(i) + wk.zeros(TWO))  # here"),
        r"Tile\[1, 2\] of float32 does not broadcast to \[1, \d+\]",
    ),
    (
        "TALL = wk.Shape(2, 8)\n" + kernel_of("out[r].store(i, wk.zeros(TALL))  # here"),
        "a row stores a tile of one row, got 2.*",
    ),
    (helper("", "return v").replace("(i)))", "(i)))  # here"), "helper needs @routine or @traced.*"),
    (helper("@wk.traced", "return v if v > 0 else -v  # here"), "this value is known only at run time.*"),
    (helper("@wk.traced", "return v * (1 / 0)  # here"), "ZeroDivisionError: division by zero"),
    (helper("@wk.traced", "return v % 2  # here"), "this operator needs integers or comparisons.*"),
    (helper("@wk.routine", "return v + missing  # here"), "name 'missing' is not defined"),
    (planner("program.launch(kernel, 3, 1, wk.rows(x))"), r"kernel takes \(first, last, x, out\), got 3 arguments"),
    (planner("program.launch(kernel, 3, 1, x, out)"), "launch needs each array in `rows`.*"),
    (planner("program.launch(kernel, 3, 1, np.ones(3), 1)"), "launch takes .*, got ndarray"),
    (planner("program.launch(kernel, 1.5, 1)"), "items needs to be an integer, got 1.5"),
    (planner("program.launch(kernel, -1, 1)"), "items needs to be from 0 .*"),
    (planner("program.launch(plan, 3, 1)"), "launch needs a function with @routine.*"),
    (planner("wk.row(x)"), r"row needs an array of one axis, got shape \(3, 70\).*"),
    (planner("kernel(0, 1, 2, 3)"), "RuntimeError: tiles and routines exist only within a kernel.*"),
    (planner("wk.Shape(1, 24)"), "a Shape needs a width that is a power of two.*"),
    (
        planner("program.launch(kernel, 3, 1, wk.rows(x), wk.rows(out))").replace("x[r].load(i)", "math.gamma(i / 2)"),
        "the kernel uses something that needs Python or Numba at run time.*",
    ),
]


def assert_at_its_line(error, cell, message):
    [(number, line)] = [(number, line) for number, line in enumerate(cell.splitlines(), 1) if "# here" in line]
    expected = rf"mine: <cell 2>:{number}: {message}\n    {re.escape(line.strip())}"
    assert re.fullmatch(expected, str(error)), str(error)
    assert len("".join(traceback.format_exception(error)).splitlines()) < 16


@pytest.mark.parametrize(("cell", "message"), MISTAKES, ids=[str(n) for n in range(len(MISTAKES))])
def test_a_mistake_is_named_at_its_line(cell, message):
    with pytest.raises(wk.KernelError) as raised:
        Notebook(cell)["mine"](X)
    assert_at_its_line(raised.value, cell, message)


def test_a_mended_kernel_runs():
    notebook = Notebook(kernel_of("out[r].store(i, x[r].load(i) * SCALE)"))
    with pytest.raises(wk.KernelError):
        notebook["mine"](X)
    notebook.run("SCALE = 2.0")
    assert (notebook["mine"](X) == 2 * X).all()


def test_a_planner_that_launches_nothing():
    with pytest.raises(wk.KernelError, match="<cell 2>:1: the planner needs to launch a kernel"):
        Notebook("@mine.planner\ndef plan(program, x, out): ...")["mine"](X)


STRAYING = """
@wk.op(x="R, N", out="R, N")
def mine(x, *, which=0, by=0):
    return x

@wk.routine
def kernel(first, last, x, which, by, room, out):
    if which == 1:
        out[0].store(0, x[by].load(0))  # 1
    elif which == 2:
        out[0].store(0, x[1].load(by))  # 2
    elif which == 3:
        out[1].store(by, 1.0)  # 3
    elif which == 4:
        room.store(by, 1.0)  # 4
    elif which == 5:
        fill(out, by)

@wk.traced
def fill(out, r):
    out.store(r, 0, wk.full(wk.Shape(4, 8), 1.0))  # 5

@mine.planner
def plan(program, x, out, which, by):
    program.launch(kernel, 1, 1, wk.rows(x), which, by, program.scratch(10), wk.rows(out))
"""
STRAYS = [
    (1, 3, "takes row 3 of x, which has 3"),
    (1, -1, "takes row -1 of x, which has 3"),
    (2, 70, "loads column 70 of x, which has 70"),
    (2, -1, "loads column -1 of x, which has 70"),
    (3, 2**40, f"stores to column {2**40} of out, which has 70"),
    (3, -1, "stores to column -1 of out, which has 70"),
    (4, 10, "stores to column 10 of the scratch, which has 10"),
    (5, 3, "stores to row 3 of out, which has 3"),
]


@pytest.mark.parametrize(("which", "by", "message"), STRAYS)
def test_a_stray_access_touches_nothing_and_the_debug_mode_names_it(which, by, message):
    mine, around_x, around_out = Notebook(STRAYING)["mine"], np.ones((5, 90), np.float32), np.zeros((5, 90), np.float32)
    x, out = around_x[1:4, 10:80], around_out[1:4, 10:80]
    mine(x, which=which, by=by, out=out)
    with wk.debug(), pytest.raises(wk.KernelError) as raised:
        mine(x, which=which, by=by, out=out)
    assert not around_out.any()
    [(number, line)] = [(n, line) for n, line in enumerate(STRAYING.splitlines(), 1) if line.endswith(f"# {which}")]
    assert str(raised.value) == f"mine: <cell 2>:{number}: {message}\n    {line.strip()}"


def test_the_debug_mode_lets_a_tile_hang_over_the_edges():
    out = np.zeros_like(X)
    with wk.debug():
        Notebook(STRAYING)["mine"](X, which=5, by=2, out=out)
    assert out.sum() == out[2, :8].sum() == 8


def test_a_graph_keeps_the_debug_mode_of_its_capture():
    with wk.debug(), wz.capture() as graph:
        Notebook(STRAYING)["mine"](wz.copy(X), which=1, by=3)
    with pytest.raises(wk.KernelError, match=r"^replay: mine: <cell 2>:9: takes row 3 of x"):
        graph.replay()


@pytest.mark.slow
def test_the_debug_mode_for_a_whole_process(run_python):
    script = HEADER + kernel_of("out[r + 1].store(i, x[r].load(i))")
    script += "try:\n    mine(np.ones((2, 3), 'f4'))\nexcept wk.KernelError as error:\n    print(error)"
    assert "takes row 2 of out, which has 2" in run_python(script, WOOTZ_DEBUG=1)
