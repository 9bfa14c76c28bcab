"""An edited kernel runs its new code, in a new process or in the same one, and an unchanged one is not compiled."""

import subprocess
import sys

import numpy as np
import pytest
from kernel.samples import HEADER, Notebook, kernel_of

import wootz as wz
from wootz.backends.cpu.custom.reads import Reads
from wootz.core import cache

ONES = np.ones((2, 5), np.float32)
SCALED = kernel_of("out[r].store(i, scaled(x[r].load(i)) + OFFSET)")
HELPER = "@wk.traced\ndef scaled(v):\n    return v * settings['scale']"


def test_editing_the_files_of_a_kernel(tmp_path):
    def run(**edits):
        for name, (old, new) in edits.items():
            (tmp_path / f"{name}.py").write_text((tmp_path / f"{name}.py").read_text().replace(old, new))
        done = subprocess.run([sys.executable, "-B", tmp_path / "main.py"], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    # The constant is unlike that of any earlier run, which has left its kernels in the cache.
    unique = f"UNIQUE = {np.random.default_rng().integers(1, 2**60)}\n"
    kernel = kernel_of("out[r].store(i, helpers.scaled(x[r].load(i)) + 1 + 0 * UNIQUE)")
    ending = "print(mine(np.ones(3, 'f4'))[0], 'compiled' if 'numba' in sys.modules else 'loaded')"
    (tmp_path / "main.py").write_text(f"import sys, helpers{HEADER}{unique}{kernel}{ending}")
    helpers = "from wootz import kernel as wk\nSCALE = 2\n@wk.traced\ndef scaled(v):\n    return v * SCALE"
    (tmp_path / "helpers.py").write_text(helpers)
    assert run() == ["3.0", "compiled"]
    assert run(main=("import sys", "# Moved down by a line.\nimport sys")) == ["3.0", "loaded"]
    assert run(main=("+ 1 +", "+ 5 +")) == ["7.0", "compiled"]
    assert run(helpers=("SCALE = 2", "SCALE = 3")) == ["8.0", "compiled"]


def test_editing_the_cells_of_a_notebook():
    notebook = Notebook("OFFSET, settings = 1.0, {'scale': 2.0}", HELPER, SCALED)
    mine = notebook["mine"]
    assert mine(ONES)[0, 0] == 3
    with wz.capture() as graph:
        before = mine(ONES)
        notebook.run("OFFSET = 2.0")
        after = mine(ONES)
    for cell, expected in [
        ("", 4),
        ("settings['scale'] = 3.0", 5),
        (HELPER.replace("v *", "v -"), 0),
        (SCALED.replace("+ OFFSET", "- OFFSET"), -4),
        ("mine.planner(lambda program, x, out: program.launch(kernel, 2, 1, wk.rows(out), wk.rows(out)))", -9),
    ]:
        notebook.run(cell)
        assert mine(ONES, out=-4 * ONES)[0, 0] == expected, cell
    graph.replay()
    assert (before[0, 0], after[0, 0]) == (3, 4)

    compiled = []
    with cache.on_compile(compiled.append):
        notebook.run(HEADER, "OFFSET, settings = 1.0, {'scale': 2.0}", HELPER, SCALED)
        assert notebook["mine"](ONES)[0, 0] == 3
    assert not compiled


def test_a_kernel_that_reads_the_environment_is_not_kept_on_disk():
    cell = "import os\n@wk.traced\ndef scaled(v):\n    return v * len(os.environ.get('NO_SUCH_NAME', 'abc'))"
    stored = []
    with cache.on_compile(stored.append):
        assert Notebook("OFFSET = 0.0", cell, SCALED)["mine"](ONES)[0, 0] == 3
    assert "custom" not in stored


MODULE = "import types\nm = types.ModuleType('m')\nm.c = 1\n"
CLOSURE = "def make(c):\n    def change(to):\n        nonlocal c\n        c = to\n    return lambda: c, change\n"
# Each is a cell that defines `f`, and one that changes its result.
CHANGES = {
    "global": ("c = 1\nf = lambda: c", "c = 2"),
    "type": ("c = 1\nf = lambda: c", "c = 1.0"),
    "sign of zero": ("c = 0.0\nf = lambda: c", "c = -0.0"),
    "NumPy scalar": ("c = np.float32(1)\nf = lambda: c", "c = np.nextafter(c, np.float32(2))"),
    "shape": ("c = wk.Shape(1, 8)\nf = lambda: c", "c = wk.Shape(2, 8)"),
    "shadowed builtin": ("f = lambda: max(1, 2)", "max = min"),
    "library function": ("g = wk.exp\nf = lambda: g", "g = wk.tanh"),
    "inner function": ("c = 1\nf = lambda: [c for _ in 'a']", "c = 2"),
    "callee": ("g = lambda: 1\nf = lambda: g()", "g = lambda: 2"),
    "recursion": ("c = 1\nf = lambda n: f(n - 1) if n else c", "c = 2"),
    "autoreload": ("f = lambda: 1", "f.__code__ = (lambda: 2).__code__"),
    "default": ("f = lambda c=1: c", "f.__defaults__ = (2,)"),
    "closure": (CLOSURE + "f, change = make(1)", "change(2)"),
    "partial": ("import functools\nc = [1]\ng = functools.partial(max, c)\nf = lambda: g()", "c[0] = 2"),
    "cached": ("import functools\nc = 1\ng = functools.cache(lambda: c)\nf = lambda: g()", "c = 2"),
    "list": ("c = [1]\nf = lambda: c", "c.append(1)"),
    "dict": ("c = {'a': (1, [2])}\nf = lambda: c", "c['a'][1][0] = 3"),
    "new key": ("c = {}\nf = lambda: c", "c['a'] = 1"),
    "set": ("c = {'a', 'b'}\nf = lambda: c", "c.pop()"),
    "array": ("c = np.zeros(2000)\nf = lambda: c[1000]", "c[1000] = 1"),
    "module": (MODULE + "f = lambda: m.c", "m.c = 2"),
    "module as a value": (MODULE + "f = lambda: getattr(m, 'c')", "m.c = 2"),
    "namespace": ("import types\nc = types.SimpleNamespace(a=1)\nf = lambda: c.a", "c.a = 2"),
    "class": ("class C:\n    a = 1\nf = lambda: C.a", "C.a = 2"),
    "new in a class": ("class B:\n    a = 1\nclass C(B): ...\nf = lambda: C.a", "C.a = 2"),
    "method": ("c = 1\nclass C:\n    def g(self): return c\no = C()\nf = lambda: o.g()", "c = 2"),
    "dataclass": (
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n    a: int\nc = C(1)\nf = lambda: c.a",
        "c.a = 2",
    ),
    "named tuple": (
        "import typing\nclass C(typing.NamedTuple):\n    a: int\nc = C(1)\nf = lambda: c.a",
        "c = C(2)",
    ),
    "enum": ("import enum\nclass C(enum.Enum):\n    A = 1\n    B = 2\nc = C.A\nf = lambda: c.value", "c = C.B"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_key_covers_what_a_function_reads(name):
    cell, change = CHANGES[name]
    notebook = Notebook(cell)
    before = Reads(notebook["f"])
    assert not before.have_changed()
    if name != "enum":  # Python puts objects in it that only their addresses name
        assert before.is_portable
        assert before.digest == Reads(Notebook("", cell)["f"]).digest
    notebook.run("unrelated = 1")
    assert not before.have_changed()
    notebook.run(change)
    assert before.have_changed()
    assert Reads(notebook["f"]).digest != before.digest


@pytest.mark.parametrize(
    "cell",
    [
        "import os\nf = lambda: os.getenv('A')",
        "import time\nf = lambda: time.time()",
        "from random import random\nf = lambda: random()",
        "f = lambda: np.random.rand()",
        "f = lambda: np.load('table.npy')",
        "f = lambda: open('settings').read()",
        "f = lambda: globals()['c']",
        "def f():\n    import settings\n    return settings.c",
        "class C:\n    __slots__ = ('a',)\nc = C()\nf = lambda: c.a",
        "import collections\nc = collections.deque([1])\nf = lambda: c[0]",
        "g = [1].pop\nf = lambda: g()",
    ],
)
def test_what_the_key_cannot_cover_stays_in_the_process(cell):
    assert not Reads(Notebook(cell)["f"]).is_portable
