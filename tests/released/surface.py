"""Describes what users of wootz program against. As a script, it prints that as JSON for the wootz that it imports."""

import dataclasses
import inspect
import json
from typing import Literal, NamedTuple, get_args, get_origin

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_PROTOCOLS = (
    *("__array__", "__bool__", "__dlpack__", "__dlpack_device__"),
    *("__getitem__", "__iter__", "__len__", "__next__"),
)


class Parameter(NamedTuple):
    """An argument of a function or a torch op, or a flag of a command."""

    name: str
    kind: str  # as `inspect` names it
    default: str | None  # its repr, or None if a caller has to give a value
    type: str = ""  # where that is enforced, as it is by a schema or a command


def breaks(released, current):
    """A line for each way in which a program written for the `released` surface could fail on the `current` one."""
    for name, old in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        old, new = ([Parameter(*fields) for fields in parameters] for parameters in (old, current[name]))
        kept = {*new, *(parameter._replace(default=None) for parameter in new)}  # a required one may gain a default
        yield from (f"{name}: {parameter.name} is gone or has changed" for parameter in old if parameter not in kept)
        if _positions(new)[: len(_positions(old))] != _positions(old):
            yield f"{name}: the order has changed"
        known = {parameter.name for parameter in old}
        for parameter in new:
            if parameter.name not in known and parameter.default is None and not parameter.kind.startswith("VAR_"):
                yield f"{name}: {parameter.name} is new and has no default"


def _positions(parameters):
    return [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]


def signature(function):
    return [
        Parameter(name, each.kind.name, None if each.default is each.empty else repr(each.default))
        for name, each in inspect.signature(function).parameters.items()
    ]


def _of_class(name, kind):
    """Only a dataclass's constructor is public: objects of the other classes come from functions such as `load`."""
    yield name, signature(kind) if dataclasses.is_dataclass(kind) else []
    if issubclass(kind, BaseException):
        yield from ((f"{name} as {base.__name__}", []) for base in kind.__mro__[1:])
        return
    for attribute, member in inspect.getmembers(kind):
        if not attribute.startswith("_") or attribute in _PROTOCOLS:
            yield f"{name}.{attribute}", signature(member) if inspect.isroutine(member) else []


def _of_modules():
    import wootz as wz

    newer = (wz.bench, wz.kernel) if hasattr(wz, "kernel") else ()  # than the first release
    for module in (wz, wz.llm, wz.testing, wz.torch, *newer):
        for attribute in module.__all__:
            name, member = f"{module.__name__}.{attribute}", getattr(module, attribute)
            if inspect.isclass(member):
                yield from _of_class(name, member)
            else:
                yield name, signature(member) if callable(member) else []


def _of_torch_ops():
    import torch

    import wootz.torch  # noqa: F401 (it registers them)

    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("wootz::"):
            name = f"torch.ops.wootz.{schema.name.removeprefix('wootz::')}.{schema.overload_name or 'default'}"
            yield name, list(map(_of_schema_argument, schema.arguments))
            yield f"{name} -> ({', '.join(str(result.type) for result in schema.returns)})", []


def _of_schema_argument(argument):
    kind = "KEYWORD_ONLY" if argument.kwarg_only else "POSITIONAL_OR_KEYWORD"
    default = repr(argument.default_value) if argument.has_default_value() else None
    written = ", written" if argument.is_write else ""
    return Parameter(argument.name, kind, default, f"{argument.real_type}{written}")


def _of_commands():
    import typer.main

    from wootz.cli import app

    for name, command in typer.main.get_command(app).commands.items():
        flags = []
        for each in command.params:
            kind = "KEYWORD_ONLY" if each.param_type_name == "option" else "POSITIONAL_ONLY"
            default = None if each.required else repr(each.default)
            annotation = each.type_descriptor.annotation
            if get_origin(annotation) is list:  # an entry of its own, so that a flag may come to repeat
                [annotation] = get_args(annotation)
                yield f"wootz {name} {each.opts[0]} repeats", []
            # Each choice is an entry of its own, so that a flag may gain others.
            choices = get_args(annotation) if get_origin(annotation) is Literal else ()
            takes = "" if choices else str(annotation)
            flags += [Parameter(flag, kind, default, takes) for flag in (*each.opts, *each.secondary_opts)]
            yield from ((f"wootz {name} {each.opts[0]} {value}", []) for value in choices)
        yield f"wootz {name}", flags


if __name__ == "__main__":
    print(json.dumps(dict([*_of_modules(), *_of_torch_ops(), *_of_commands()])))
