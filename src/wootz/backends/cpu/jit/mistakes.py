"""This module turns what goes wrong in compiling a user's kernel into a short error at the user's line."""

import dis
import re
import traceback
from types import CodeType

from wootz.backends.cpu.jit.places import Place, innermost, is_library
from wootz.core.errors import KernelError

_NO_TRUTH = "a tile is neither true nor false: use `where`"
# Numba's words for the usual mistakes, and ours.
_REWORDINGS = {
    r"Untyped global name '(\w+)'.*<class 'function'>": r"\1 needs @routine or @traced, to be called from a routine",
    r"Untyped global name '(\w+)'.*<class '(?:\w+\.)*(\w+)'>": r"a routine cannot use \1, which is a \2",
    r"NameError: (name '\w+' is not defined)": r"\1",
    r"Unknown attribute 'Shape'": "a Shape has to be a constant, made outside of the routine",
    r"Unknown attribute '(\w+)' of type Module\(<module '([\w.]+)'": r"a routine cannot use \2.\1",
    r"Unknown attribute '(\w+)' of type (.*)": r"\2 has no attribute '\1'",
    r"Cannot unify (.+?) and (.+?) for '(\w+)": r"\3 needs one type, and gets both \1 and \2",
    r"Can't unify return type": "a routine needs to return one type",
    r"NRT required|>>> (zeros|ones|empty|full|array|arange)\(": "a routine cannot allocate: use `scratch` or `temp`",
    r"Invalid use of getiter with parameters \((.*)\)": r"a loop needs a range or a tuple, got \1",
    r">>> bool\(Tile": _NO_TRUTH,
    r">>> (\w+)\((.*)\)": r"\1 does not take (\2)",
}


def explained(error: Exception, otherwise: Place) -> KernelError:
    """Returns the error in short, at the innermost line of the user's that it concerns."""
    if isinstance(error, KernelError):
        return error
    place = innermost(reversed(list(traceback.walk_tb(error.__traceback__))))
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()
    if type(error).__module__.startswith("numba."):
        if (at := getattr(error, "loc", None)) and at.line and not is_library(at.filename):
            place = Place(at.filename, at.line)
        text = _reworded(text)
    elif not isinstance(error, TypeError | ValueError) or not text:
        text = f"{type(error).__name__}: {text}"
    return KernelError((place or otherwise).show(text.partition("\n")[0]))


def _reworded(text: str) -> str:
    text = re.sub(r"Literal\[(\w+)\]\(.*?\)", r"\1", text)
    for pattern, words in _REWORDINGS.items():
        if found := re.search(pattern, text):
            return found.expand(words)
    return re.sub(r"^(Failed in \w+ mode pipeline.*\n)+", "", text).strip()


def refuse_python(code: CodeType) -> None:
    """Raises on the statements that Numba would compile, but that would not run as they do in Python."""
    for step in dis.get_instructions(code):
        if step.opname == "RAISE_VARARGS":
            problem = "a routine cannot raise or assert: the planner can"
        elif step.opname in ("CHECK_EXC_MATCH", "POP_EXCEPT"):
            problem = "a routine cannot catch exceptions"
        elif step.opname == "YIELD_VALUE":
            problem = "a routine cannot yield"
        elif (step.opname, step.argval) == ("LOAD_GLOBAL", "print"):
            problem = "a routine cannot print: store the value in an output"
        else:
            continue
        line = step.positions.lineno if step.positions else None
        raise KernelError(Place(code.co_filename, line or code.co_firstlineno).show(problem))
