"""Reads from a model's source what no example shows: how it reaches around the layers that `patch` would replace."""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from wootz.torch.proofs import is_stock

_DESCRIPTIONS = {"dtype", "device", "shape"}  # what a packed layer can still say of its weight
_SET_UP = ("init", "tie", "resize", "reset")  # words in the names of functions that no forward pass calls


class Habits(NamedTuple):
    weights_read: frozenset[str]  # each `name` in `x.name.weight`, where the values are used outside training
    attention_options: frozenset[str]  # the keywords that it passes to an attention function
    mends_sdpa: bool  # whether it does something else for SDPA alone, which may get no mask where eager attention does
    lists_attentions: bool  # whether it does something else for any attention but those two


def habits_of(model: Any) -> Habits:
    """Joins the habits of the model's files in transformers, and of the `forward` of each class from elsewhere."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    code = {sys.modules[kind.__module__] for kind in kinds if kind.__module__.startswith("transformers.models.")}
    parts = [
        *map(_of_code, code),
        *(_of_code(vars(x)["forward"]) for x in kinds if "forward" in vars(x) and not is_stock(x)),
    ]
    return Habits(
        frozenset().union(*(part.weights_read for part in parts)),
        frozenset().union(*(part.attention_options for part in parts)),
        any(part.mends_sdpa for part in parts),
        any(part.lists_attentions for part in parts),
    )


@functools.cache
def _of_code(code: Any) -> Habits:
    try:
        nodes = list(_in_inference(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, TypeError, SyntaxError):  # as at a prompt. A packed layer then refuses to give its values
        nodes = []
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    described = {node.value for node in attributes if node.attr in _DESCRIPTIONS}
    owners = [node.value for node in attributes if node.attr == "weight" and node not in described]
    calls = [node for node in nodes if isinstance(node, ast.Call) and _name_of(node.func) == "attention_interface"]
    tests = [ast.unparse(node) for node in nodes if isinstance(node, ast.Compare)]
    tests = [test for test in tests if "_attn_implementation" in test and "'sdpa'" in test]
    return Habits(
        frozenset(map(_name_of, owners)) - {"self", ""},
        frozenset(keyword.arg for call in calls for keyword in call.keywords if keyword.arg),
        any(test.endswith("== 'sdpa'") for test in tests),
        any(not test.endswith("== 'sdpa'") for test in tests),
    )


def _name_of(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _in_inference(node: ast.AST) -> Iterator[ast.AST]:
    """Walks the tree, past what runs only while a model is built or trained."""
    if isinstance(node, ast.FunctionDef) and any(word in node.name.split("_") for word in _SET_UP):
        return
    yield node
    is_training = isinstance(node, ast.If) and _needs_training(node.test)
    for child in node.orelse if isinstance(node, ast.If) and is_training else ast.iter_child_nodes(node):
        yield from _in_inference(child)


def _needs_training(test: ast.AST) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_needs_training, test.values))
    return _name_of(test) == "training"
