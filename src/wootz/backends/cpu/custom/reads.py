"""This module finds all that a user's function depends on: its code, what it calls, and the constants that it reads.

It follows the objects in memory and never a source file, which a notebook lacks, and which may be newer than the code.
"""

import builtins
import dis
import enum
import functools
import hashlib
import inspect
import operator
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wootz.backends.cpu.jit.places import Place, is_library
from wootz.backends.cpu.jit.tracing import Record, Traced, Tree

_ABSENT = object()
_MOST_OBJECTS = 20_000  # a planner may mention something as large as a model
_ATOMS = (
    type(None),
    type(...),
    type(NotImplemented),
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    np.generic,
    np.dtype,
)
# The functions of these modules depend on their arguments alone, but for the exceptions.
_PURE_MODULES = {
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "fractions", "dataclasses"),
    *("abc", "enum", "types", "typing", "numpy", "ml_dtypes", "wootz"),
}
_IMPURE_NAMES = {
    *("open", "input", "eval", "exec", "globals", "__import__", "id", "hash"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "memmap", "random", "get_num_threads"),
}
_HEAP_TYPE = 1 << 9  # among the flags of a class
_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)


class Reads:
    """These are the things that some values depend on, as they are at this moment."""

    def __init__(self, *values: object) -> None:
        self.unknown: list[object] = []  # what the digest names only by its address
        self.places: list[tuple[Place, bytes]] = []  # where each function's lines lie, which is not in the digest
        self._hash = hashlib.sha256(sys.version.encode())
        self._seen: dict[int, tuple[int, object]] = {}
        self._names: dict[tuple[int, Any], tuple[Callable[[Any, Any], Any], Any, Any]] = {}
        self._probes: list[Callable[[], bool]] = []
        self._pending = list(values)
        for value in self._pending:  # which grows meanwhile
            self._visit(value)
        self._pending.clear()
        self.digest = self._hash.hexdigest()

    @property
    def is_portable(self) -> bool:
        """Tells whether the digest means the same in another process."""
        return not self.unknown

    def have_changed(self) -> bool:
        """Tells whether a name has been bound anew since, or an object has been changed. Every call asks this."""
        for get, name, value in self._names.values():
            if get(name, _ABSENT) is not value:
                return True
        for holds in self._probes:  # noqa: SIM110 (a generator would double the time)
            if not holds():
                return True
        return False

    def _note(self, label: object, *children: object) -> None:
        self._hash.update(ascii((label, len(children))).encode())
        self._pending += children

    def _read(self, namespace: Mapping[Any, Any], name: Any) -> Any:
        value = namespace.get(name, _ABSENT)
        self._names[id(namespace), name] = namespace.get, name, value
        return value

    def _attribute(self, owner: object, name: str) -> Any:
        """Reads an attribute that is in no dictionary, such as a function's code or a cell's contents."""

        def get(name: str, default: object) -> Any:
            try:
                return getattr(owner, name, default)
            except ValueError:  # of an empty cell
                return default

        self._names[id(owner), name] = get, name, (value := get(name, _ABSENT))
        return value

    def _visit(self, value: Any) -> None:
        if value is _ABSENT:
            self._note("absent")
        elif isinstance(value, _ATOMS) and not isinstance(value, enum.Enum):
            self._note((type(value).__name__, value.tobytes() if isinstance(value, np.generic) else value))
        elif type(value) in (tuple, Tree):
            self._note("tuple", *value)
        elif id(value) in self._seen:
            self._note(("again", self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = len(self._seen), value
            if len(self._seen) > _MOST_OBJECTS or not (self._code(value) or self._data(value) or self._object(value)):
                self._unknown(value)

    def _unknown(self, value: object) -> None:
        self.unknown.append(value)
        self._note(("unknown", id(value)))

    def _code(self, value: Any) -> bool:
        """Visits a value if it is code, or wraps some."""
        match value:
            case types.CodeType():
                names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
                counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
                self._note((value.co_code, value.co_exceptiontable, names, counts), *value.co_consts)
                self.places.append((Place.of(value), value.co_linetable))
            case types.FunctionType() if not is_library(value.__code__.co_filename):
                own = [self._attribute(value, name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
                cells = [self._attribute(cell, "cell_contents") for cell in value.__closure__ or ()]
                globals_read = [self._global(value, path) for path in _paths(value.__code__)]
                self._note("function", *own, *cells, *globals_read, vars(value) or None)
            case Traced():
                self._note(type(value).__name__, value.function)
            case functools.partial():
                self._note("partial", value.func, value.args, value.keywords)
            case types.MethodType():
                self._note("method", value.__func__, value.__self__)
            case property():
                self._note("property", value.fget)
            case _ if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
                self._note(type(value).__name__, value.__wrapped__)
            case _:
                return False
        return True

    def _global(self, function: types.FunctionType, path: tuple[str, ...]) -> object:
        """Returns what a dotted name stands for, as far as it leads through modules."""
        if path[0] == "import":  # what it finds is known only once it has run
            if path[1].partition(".")[0] not in _PURE_MODULES:
                self._unknown(function)
            return None
        value = self._read(function.__globals__, path[0])
        if value is _ABSENT:
            value = vars(builtins).get(path[0], _ABSENT)
        for name in path[1:]:
            if not isinstance(value, types.ModuleType):
                break
            if _is_pure(value.__name__):
                value = getattr(value, name, _ABSENT)
            elif name in vars(value):
                value = self._read(vars(value), name)
            else:
                self._read(vars(value), name)
                self._unknown(value)  # it may have a `__getattr__`
                return None
        return value

    def _data(self, value: Any) -> bool:
        """Visits a value if it is a container."""
        if type(value) is list:
            items = tuple(value)
            self._probes.append(lambda: len(value) == len(items) and all(map(operator.is_, value, items)))
            self._note("list", *items)
        elif type(value) is dict:
            self._watch_size(value)
            self._note("dict", *((key, self._read(value, key)) for key in list(value)))
        elif type(value) in (set, frozenset):
            members = frozenset(value)
            self._probes.append(lambda: value == members)
            self._note("set", *sorted(members, key=repr))
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            contents = value.tobytes()
            self._probes.append(lambda: value.tobytes() == contents)
            self._note((value.shape, value.dtype, hashlib.sha256(contents).digest()))
        else:
            return False
        return True

    def _object(self, value: Any) -> bool:
        """Visits a module, a class, an instance or a library's function, if all that it holds can be seen."""
        if isinstance(value, types.ModuleType):
            if _is_pure(value.__name__):
                self._note(value.__name__)
            elif _is_users(value):
                self._note("module", *self._members(vars(value)))
            else:
                return False
        elif isinstance(value, type) and _is_users_class(value):
            self._note("class", *value.__bases__, *self._members(vars(value)))
        elif isinstance(value, Record | enum.Enum):
            own = vars(value).values() if isinstance(value, Record) else (value.name, value.value)
            self._note("record", type(value), *own)
        elif type(value) is types.SimpleNamespace or _is_plain(type(value)):
            fields = value if isinstance(value, tuple) else ()
            self._note("instance", type(value), getattr(value, "__dict__", None), *fields)
        elif name := _name_in_library(value):
            self._note(name)
        else:
            return False
        return True

    def _members(self, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Reads a module's or a class's names, but for those that Python itself has put there."""
        self._watch_size(namespace)
        names = [name for name, value in list(namespace.items()) if not _is_pythons(name, value)]
        return [(name, self._read(namespace, name)) for name in names]

    def _watch_size(self, namespace: Mapping[Any, Any]) -> None:
        size = len(namespace)
        self._probes.append(lambda: len(namespace) == size)


def _is_pythons(name: str, member: Any) -> bool:
    """Tells whether Python has put this member in a module or a class, as it does for a dataclass or a named tuple."""
    function = getattr(member, "__func__", None) if isinstance(member, classmethod | staticmethod) else member
    if inspect.isfunction(function):
        return name.startswith("_") and is_library(function.__code__.co_filename)
    return name.startswith("__") or isinstance(member, _SLOTS) or type(member).__name__ in ("_tuplegetter", "_abc_data")


def _is_pure(module: str) -> bool:
    top, *inner = module.split(".")
    return top.lstrip("_") in _PURE_MODULES and _IMPURE_NAMES.isdisjoint(inner)


def _is_users(module: types.ModuleType | None) -> bool:
    """Tells whether a module is the user's Python code. A notebook's has no file, and may not be listed at all."""
    if getattr(module, "__name__", "__main__") == "__main__":
        return True
    if file := getattr(module, "__file__", None):
        return file.endswith(".py") and not is_library(file)
    return getattr(module, "__spec__", None) is None


def _is_users_class(kind: type) -> bool:
    is_native = not kind.__flags__ & _HEAP_TYPE or inspect.isbuiltin(vars(kind).get("__new__"))
    return not is_native and _is_users(sys.modules.get(kind.__module__))


def _is_plain(kind: type) -> bool:
    """Tells whether a class is the user's, and its instances hold nothing but attributes or a tuple's items."""
    bases = [base for base in kind.__mro__ if base not in (object, tuple)]
    return bool(bases) and all(_is_users_class(base) and not vars(base).get("__slots__") for base in bases)


def _name_in_library(value: Any) -> str | None:
    """Returns the name of a pure function or a class, if that name leads to it: a closure's does not."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if isinstance(value, np.ufunc):
        module, name = "numpy", value.__name__
    elif inspect.isbuiltin(value) and isinstance(value.__self__, type):  # such as `tuple.__new__`
        module = value.__self__.__module__
    if not (isinstance(module, str) and isinstance(name, str) and _is_pure(module)) or name in _IMPURE_NAMES:
        return None
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return f"{module}.{name}" if found is value or getattr(found, "__wrapped__", None) is value else None


@functools.lru_cache(1024)
def _paths(code: types.CodeType) -> list[tuple[str, ...]]:
    """Lists each global name that the code reads with the attributes that follow it, and each `("import", name)`."""
    paths: list[tuple[str, ...]] = []
    follows = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            paths.append((step.argval,))
            follows = True
        elif follows and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            follows = False
            if step.opname == "IMPORT_NAME":
                paths.append(("import", step.argval))
    inner = (path for each in code.co_consts if isinstance(each, types.CodeType) for path in _paths(each))
    return list(dict.fromkeys([*paths, *inner]))
