"""Where Python would raise, or machine code would give another number than Python, a user's kernel raises."""

import numpy as np
import pytest
from kernel.samples import HEADER, Notebook, kernel_of

import wootz as wz
from wootz import kernel as wk

# One kernel has them all, to save compiles.
KERNEL = """
@wk.op(x="R, N", out="R")
def mine(x, *, which=0):
    return x[:, 0]

@wk.routine
def value(which, x):
    n = int(x)  # 0
    if which == 1:
        total = 0
        for i in range(0, 4, n):  # 1
            total += i
        return total
    if which == 2:
        return (5, 6, 7)[n]  # 2
    if which == 3:
        for i in range(n):
            latest = i
        return latest  # 3
    if which == 4:
        return 7 // n  # 4
    if which == 5:
        n %= n - 1  # 5
    if which == 6:
        return divmod(7, n)[1]  # 6
    if which == 7:
        return 2**n  # 7
    if which == 8:
        return 1 << n  # 8
    if which == 9:
        return (5, 6, 7).index(n)  # 9
    if which == 10:
        return quotient(n + 7, n)
    if which == 11:
        return halved(n)
    if which == 12:
        return math.floor(1 / x)  # 12
    if which == 13:
        return np.int32(x)  # 13
    return n

@wk.traced
def quotient(a, b):
    return a // b  # 10

@wk.traced
def halved(a):
    return a >> 1  # 11

@wk.traced
def through(which, x):
    return value(which, x)

@wk.routine
def kernel(first, last, x, which, out):
    for r in range(first, last):
        out.store(r, through(which, x[r].number(0)))

@mine.planner
def plan(program, x, out, which):
    program.launch(kernel, x.shape[0], 1 << 16, wk.rows(x), which, wk.row(out))
""".strip()
# Each is a branch of `value`, an input that is fine, its result, one that is not, and the message.
PROBLEMS = [
    (0, 2.5, 2, np.nan, "a float that becomes an integer is NaN or too large"),
    (0, -2.5, -2, 1e30, "a float that becomes an integer is NaN or too large"),
    (1, 2, 2, 0, "a range has step 0"),
    (2, 2, 7, 3, "an index is outside its tuple"),
    (2, -3, 5, -4, "an index is outside its tuple"),
    (3, 3, 2, 0, "a variable is read before it is assigned"),
    (4, -2, -4, 0, "an integer is divided by zero"),
    (5, 3, 1, 1, "an integer is divided by zero"),
    (6, 4, 3, 0, "an integer is divided by zero"),
    (7, 0, 1, -1, "an integer is raised to a negative power: make it a float"),
    (8, 0, 1, -1, "a shift is negative, or as long as the integer"),
    (8, 62, 2**62, 64, "a shift is negative, or as long as the integer"),
    (9, 6, 1, 0, "a routine meets a value on which Python would raise"),
    (10, 2, 4, 0, "an integer is divided by zero"),
    (10, 7, 2, -1, "`//`, `%` or `>>` gets a negative number in a traced function: use it in a routine"),
    (11, 5, 2, -5, "`//`, `%` or `>>` gets a negative number in a traced function: use it in a routine"),
    (12, -0.5, -2, 0, "a float that becomes an integer is NaN or too large"),
    (13, -(2**31), -(2**31), 2**31, "a float that becomes an integer is NaN or too large"),
]


@pytest.fixture(scope="module")
def mine():
    return Notebook(KERNEL)["mine"]


@pytest.mark.parametrize(("which", "fine", "result", "wrong", "message"), PROBLEMS)
def test_a_problem_in_any_item_raises(mine, which, fine, result, wrong, message):
    x = np.full((64, 1), fine, np.float32)
    x[-1] = wrong
    with pytest.raises(wk.KernelError) as raised:
        mine(x, which=which)
    assert str(raised.value) == f"mine: {message} (within `wootz.kernel.debug()`, this error names its line)"
    with wk.debug(), pytest.raises(wk.KernelError) as raised:
        mine(x, which=which)
    [(number, line)] = [(n, line) for n, line in enumerate(KERNEL.splitlines(), 1) if line.endswith(f"# {which}")]
    assert str(raised.value) == f"mine: <cell 2>:{number}: {message}\n    {line.strip()}"
    x[-1] = fine
    assert (mine(x, which=which) == result).all()


def test_a_replay_raises_the_first_problem_and_then_recovers(mine):
    x = np.zeros((2, 1), np.float32)
    with wz.capture() as graph:
        copied = wz.copy(x)
        results = [mine(copied, which=which) for which in (0, 1, 4)]
    with pytest.raises(wk.KernelError, match=r"^replay: mine: a range has step 0"):
        graph.replay()
    x[:] = 2
    graph.replay()
    assert [result[0] for result in results] == [2, 2, 3]


def test_a_variable_may_be_assigned_on_only_the_paths_that_read_it():
    lines = """
a, b = 1, 2
while a < 20:
    a, b = b, a + b
    if a > 3:
        c = a
        continue
    d = a
for j, e in enumerate((1.0, 2.0)):
    z = e + j
if r:
    v = x[r].load(i)
total = a + c + d + z
out[r].store(i, v + total if r else wk.full(wk.WIDE, total))
"""
    mine = Notebook(kernel_of(*lines.splitlines()))["mine"]
    assert mine(np.ones((2, 1), np.float32)).tolist() == [[48], [49]]


def test_floats_follow_numpy():
    mine = Notebook(kernel_of("v = x[r].number(0)", "out[r].store(i, 1 / v + math.sqrt(v))"))["mine"]
    np.testing.assert_array_equal(mine(np.array([[0], [-1], [4]], np.float32)), [[np.inf], [np.nan], [2.25]])


@pytest.mark.slow
def test_a_kernel_from_the_disk_names_its_problem(run_python):
    script = HEADER + kernel_of("out[r].store(i, 1 // r)")
    script += "try:\n    mine(np.ones(3, 'f4'))\nexcept wk.KernelError as error:\n    print(error)"
    run_python(script)
    printed = run_python(script + "\nimport sys\nprint('numba' in sys.modules)")
    assert printed.startswith("mine: an integer is divided by zero")
    assert printed.endswith("False")
