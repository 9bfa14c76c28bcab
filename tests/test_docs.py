"""The manual is true: its programs run, its signatures and commands exist, and its links lead somewhere."""

import functools
import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest

import wootz as wz
from wootz.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# What runs after a page's programs, and what they have to print.
AFTERWARDS = {
    "architecture.md": """
import numpy as np
from wootz.backends.cpu.program import Program
from wootz.core.spec import Spec
x, out, program = np.arange(12, dtype="f2").reshape(3, 4), np.zeros((3, 4), "f4"), Program()
specs = [Spec.dense(array.shape, array.dtype, slot) for slot, array in enumerate((x, out))]
double(program, *specs)
program.finish(specs)((x, out))
assert (out == 2 * x).all()

from wootz.testing import check, checker
checker._checkers()["relu"] = RELU_CHECKER
assert check("relu", "reference", small=True).passed
""",
    "models.md": "assert len(sequence) == len(ids) and model.decode([logits.argmax()]) == ' Paris'",
}
SLOW = {"gpus.md", "stacks.md"}  # their programs use WebGPU and torch.compile
PRINTED = {
    "README.md": r"^\[( *\d{1,3}){4}\]$",
    "kernels.md": "^gated_norm: .* µs, its peer .* as fast$",
    "models.md": "iron",
    "stacks.md": r"is Paris(.|\n)*tensor\(2\.\)",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] if page in SLOW else []) for page in pages_with("python")]
)
def test_the_programs_run(page, run_python):
    if page == "gpus.md" and (reason := next(info.reason for info in wz.backends() if info.name == "webgpu")):
        pytest.skip(reason)
    if page == "stacks.md" and not shutil.which("c++"):
        pytest.skip("torch.compile needs a C++ compiler")
    printed = run_python("\n".join([*blocks(page, "python"), AFTERWARDS.get(page, "")]))
    assert re.search(PRINTED.get(page, "^$"), printed), printed


@pytest.mark.parametrize("page", pages_with("py"))
def test_the_signatures_are_the_real_ones(page):
    signatures = re.findall(r"([\w.]+)\(([^()]*)\)", re.sub("#.*", "", "".join(blocks(page, "py"))))
    assert signatures
    for name, text in signatures:
        namespace = {}
        exec(f"def stated({text}): ...", namespace)
        real = inspect.signature(functools.reduce(getattr, name.split("."), wz)).parameters
        for stated in inspect.signature(namespace["stated"]).parameters.values():
            assert (stated.kind, stated.default) == (real[stated.name].kind, real[stated.name].default), name


@pytest.mark.parametrize(
    "page", [page for page in pages_with("sh") if "\nwootz " in "\n" + "".join(blocks(page, "sh"))]
)
def test_the_commands_have_those_options(page, capsys):
    for line in re.findall("^wootz (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
        assert main([*shlex.split(line, comments=True), "--help"]) == 0, line
    assert main(["generate", "--unheard-of", "--help"]) == 2


def test_the_links_lead_somewhere():
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\(([^):#]*)(?:#(.*?))?\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
