"""The bridge lets Numba compile routines that hold tiles and records, and call traced code on them.

Every such value has one Numba type, made from its Tree. To type an operation on it, we trace the operation
into a function that is thrown away; to lower it, we trace it again in place.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, compiler, datamodel, types
from numba.core.codegen import CodeLibrary
from numba.core.imputils import lower_builtin, lower_constant, lower_getattr_generic
from numba.core.ir import Assign
from numba.core.registry import cpu_target
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    Signature,
    infer_getattr,
    infer_global,
)
from numba.core.typing.typeof import typeof_impl
from numba.extending import register_model

from wootz.backends.cpu.jit import mistakes, problems, strict
from wootz.backends.cpu.jit.places import Place, is_library
from wootz.backends.cpu.jit.tile import BOOL, F32, F64, I64, Tile, as_tile, describe
from wootz.backends.cpu.jit.tracing import Method, Record, Traced, Tree, emit, emitting, flatten
from wootz.core.errors import KernelError

_SCALARS = {BOOL: types.boolean, I64: types.int64, F32: types.float32, F64: types.float64}
SOURCES: dict[str, list[str]] = {}  # by a routine's symbol: its LLVM module, and those of Numba's that it calls
_under_way: set[tuple[Traced, tuple[Any, ...]]] = set()  # the users' routines that are being compiled


class TreeType(types.Callable):  # type: ignore[misc]
    """Numba sees a tile, a record or a traced function as a value of this type."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        name = getattr(tree.cls, "__name__", None) or repr(tree.detail)
        super().__init__(describe(tree.detail) if tree.cls is Tile else name)

    @property
    def key(self) -> Tree:
        return self.tree

    def get_call_type(self, context: Any, args: Sequence[Any], kws: Any) -> Signature | None:
        if kws:
            raise TypeError(f"a routine passes arguments by position, got {next(iter(dict(kws)))}=")
        return Signature(_result_type(operator.call, (self, *args)), args, recvr=self)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, sig: Signature) -> Any:
        return TreeType


@register_model(TreeType)
class _Model(datamodel.models.PrimitiveModel):  # type: ignore[misc]
    """Such a value is held as a structure of its run-time parts."""

    def __init__(self, manager: Any, kind: TreeType) -> None:
        super().__init__(manager, kind, ir.LiteralStructType(kind.tree.kinds()))


def _to_numba(value: Any) -> tuple[Any, Any]:
    """Returns the Numba type and the LLVM value that stand for a value of traced code."""
    if value is None:
        return types.none, cpu_target.target_context.get_dummy_value()
    if type(value) is tuple:
        kinds, values = zip(*map(_to_numba, value), strict=True)
        kind = types.BaseTuple.from_types(kinds)
        return kind, cpu_target.target_context.make_tuple(emit(), kind, values)
    if isinstance(value, int | float):
        value = as_tile(value)
    if isinstance(value, Tile) and value.rows == 1 and value.kind in _SCALARS:
        return _SCALARS[value.kind], value.value
    tree, parts = flatten(value)
    return TreeType(tree), cgutils.make_anonymous_struct(emit(), parts)


def _from_numba(kind: Any, value: Any) -> Any:
    """Returns the value of traced code that a Numba type and an LLVM value stand for."""
    if kind == types.none:
        return None
    if isinstance(kind, types.BaseTuple):
        return tuple(_from_numba(item, emit().extract_value(value, i)) for i, item in enumerate(kind))
    if isinstance(kind, TreeType):
        return kind.tree.build(emit().extract_value(value, i) for i in range(len(value.type)))
    if isinstance(kind, types.StringLiteral):
        return kind.literal_value
    if not isinstance(kind, types.Integer | types.Float | types.Boolean):
        raise TypeError(f"a kernel passes on only numbers, tiles, rows, tuples and constants, got {kind}")
    is_unsigned = isinstance(kind, types.Integer) and not kind.signed
    return Tile(value).astype(I64, signed=False) if is_unsigned else Tile(value)


def _apply(function: Callable[..., Any], builder: Any, kinds: Sequence[Any], values: Sequence[Any]) -> Any:
    """Traces `function` on Numba's values, and returns the type and value of its result."""
    with emitting(builder):
        return _to_numba(function(*map(_from_numba, kinds, values)))


@functools.cache
def _result_type(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    """Finds the type that `function` returns, by tracing it into a draft."""
    parameters = [cpu_target.target_context.get_value_type(kind) for kind in kinds]
    draft = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "draft")
    return _apply(function, ir.IRBuilder(draft.append_basic_block()), kinds, draft.args)[0]


def _lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, sig, values: _apply(function, builder, sig.args, values)[1]


@functools.cache
def _getter(name: str) -> Callable[[Any], Any]:
    def get(owner: Any) -> Any:
        if name not in vars(owner) and not hasattr(type(owner), name):
            raise TypeError(f"{type(owner).__name__} has no attribute {name!r}")
        is_method = name not in vars(owner) and callable(getattr(type(owner), name))
        return Method(owner, name) if is_method else getattr(owner, name)

    return get


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = TreeType

    def generic_resolve(self, kind: TreeType, name: str) -> Any:
        return None if name == "__call__" else _result_type(_getter(name), (kind,))


@lower_getattr_generic(TreeType)  # type: ignore[untyped-decorator]
def _lower_attribute(context: Any, builder: Any, kind: TreeType, value: Any, name: str) -> Any:
    tree = kind.tree
    names = [field.name for field in dataclasses.fields(tree.cls)] if dataclasses.is_dataclass(tree.cls) else []
    if name not in names:
        return _apply(_getter(name), builder, [kind], [value])[1]
    # Taking all of a large record apart for one field would double the time to compile.
    index = names.index(name)
    start = sum(len(field.kinds()) for field in tree.detail[:index])
    with emitting(builder):
        return _to_numba(tree.detail[index].build(builder.extract_value(value, i) for i in itertools.count(start)))[1]


def _register_operator(function: Callable[..., Any]) -> None:
    """Lets routines apply one of Python's operators to tiles and records."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: tuple[Any, ...], kws: Any) -> Signature | None:
            ours = any(isinstance(kind, TreeType) for kind in args)
            return Signature(_result_type(function, args), args, None) if ours else None

    infer_global(function)(Template)
    lower_builtin(function, TreeType, types.VarArg(types.Any))(_lowering(function))
    for scalar in (types.Number, types.Boolean):
        lower_builtin(function, scalar, TreeType)(_lowering(function))


_OPERATORS = "add sub mul truediv and_ or_ iadd isub imul itruediv neg invert lt le gt ge eq ne getitem setitem"
for _name in _OPERATORS.split():
    _register_operator(getattr(operator, _name))
lower_builtin(TreeType, TreeType, types.VarArg(types.Any))(_lowering(operator.call))
lower_constant(TreeType)(lambda context, builder, kind, value: ir.LiteralStructType([])(None))
for _cls in (Record, Traced):
    typeof_impl.register(_cls, lambda value, context: TreeType(flatten(value)[0]))


class _Collector(CodeLibrary):  # type: ignore[misc]
    """This library only keeps the IR.

    Numba's own would optimize and assemble each routine, and again in its callers.
    """

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.sources: list[str] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.sources.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.sources.append(library.get_llvm_str())

    finalize = get_function = get_llvm_str = get_asm_str = None


def _compile(routine: Traced, kinds: tuple[Any, ...], pipeline: type = compiler.Compiler) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.forceinline, flags.error_model = True, "numpy"
    library, contexts = _Collector(repr(routine)), (cpu_target.typing_context, cpu_target.target_context)
    compiled = compiler.compile_extra(*contexts, routine.function, kinds, None, flags, {}, library, pipeline)
    SOURCES[compiled.fndesc.mangled_name] = library.sources
    return compiled


_compile_ours = functools.cache(_compile)


@functools.cache
def _compile_users(routine: Traced, kinds: tuple[Any, ...]) -> Any:
    code = routine.function.__code__
    mistakes.refuse_python(code)
    if (routine, kinds) in _under_way:
        raise TypeError(f"{routine.function.__name__} cannot call itself")
    _under_way.add((routine, kinds))
    try:
        compiled = _compile(routine, kinds, strict.Pipeline)
        _refuse_arrays(compiled.type_annotation)
        if isinstance(compiled.signature.return_type, types.Optional):
            raise TypeError("a routine needs to return a value on every path, or on none")
        return compiled
    except Exception as error:  # here, or else Numba would wrap it once more in each routine on the way out
        raise mistakes.explained(error, Place.of(code)) from None
    finally:
        _under_way.remove((routine, kinds))


def _refuse_arrays(typed: Any) -> None:
    """Numba would index an array without a check, and compile a large one's address into the code."""
    for block in typed.blocks.values():
        for assignment in block.find_insts(Assign):
            if isinstance(typed.typemap.get(assignment.target.name), types.Array):
                problem = "a routine cannot use a NumPy array: make it an input, or read it in a traced function"
                raise KernelError(Place(assignment.loc.filename, assignment.loc.line).show(problem))


def forget_users_code() -> None:
    """Has users' functions compiled and traced anew, since what they call or read may have changed."""
    _compile_users.cache_clear()
    _result_type.cache_clear()


def call(routine: Traced, arguments: Sequence[Any]) -> Any:
    """Emits a call of the routine, which is first compiled for arguments of these types."""
    kinds, values = zip(*map(_to_numba, arguments), strict=True)
    is_ours = is_library(routine.function.__code__.co_filename)
    compiled = (_compile_ours if is_ours else _compile_users)(routine, kinds)
    context, signature = cpu_target.target_context, compiled.signature
    status, result = context.call_internal_no_propagate(emit(), compiled.fndesc, signature, values)
    if not is_ours:
        problems.return_if(status.is_error, status.code)
    return _from_numba(signature.return_type, result)
