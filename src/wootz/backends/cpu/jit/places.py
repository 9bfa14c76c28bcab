"""This module tells a user's code from the libraries', and finds the line of it that is being compiled."""

import functools
import importlib.util
import linecache
import os
import sysconfig
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

_LIBRARIES = ("wootz", "numba", "llvmlite", "numpy", "ml_dtypes")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_NUMBA_PASSES = ("numba.core.lowering", "numba.core.typeinfer")  # whose objects know the line that they work on


class Place(NamedTuple):
    file: str
    line: int

    @classmethod
    def of(cls, code: CodeType) -> "Place":
        return cls(code.co_filename, code.co_firstlineno)

    def show(self, message: str) -> str:
        """Puts the place before a message, and its text, if that can be found, below."""
        linecache.checkcache(self.file)
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}: {message}" + (f"\n    {text}" if text else "")


def is_library(file: str) -> bool:
    """Tells whether a file is part of Python, of wootz, or of what wootz compiles with."""
    top = file.removeprefix(_STANDARD).partition(os.sep)[0]
    is_standard = file.startswith(_STANDARD) and top not in ("site-packages", "dist-packages")
    return is_standard or file.startswith(("<frozen ", *_folders()))


@functools.cache
def _folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    return tuple(folder + os.sep for spec in specs for folder in spec.submodule_search_locations or ())


def innermost(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    """Returns the first user's line that one of these frames runs, or has Numba compile."""
    for frame, line in frames:
        place, module = Place(frame.f_code.co_filename, line), frame.f_globals.get("__name__", "")
        if module.startswith("wootz."):  # its file may be "<string>", for a method that `dataclass` has written
            continue
        if module in _NUMBA_PASSES:
            at = getattr(frame.f_locals.get("self"), "loc", None)
            place = Place(at.filename, at.line) if at and at != -1 and at.line else place  # -1 before the first line
        if not is_library(place.file):
            return place
    return None
