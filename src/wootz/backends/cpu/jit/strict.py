"""Numba compiles a user's routine with this pipeline, which tests for what would silently give a wrong number.

Floats are left alone: they give infinities and NaN, as in the NumPy definition.
"""

import operator
from collections.abc import Sequence
from typing import Any

from numba.core import callconv, cgutils, compiler, cpu, ir, lowering, types
from numba.core.compiler_machinery import register_pass
from numba.core.typed_passes import NativeLowering

from wootz.backends.cpu.jit.problems import Problem, status_of
from wootz.backends.cpu.jit.tile import BOOL, Tile, refuse
from wootz.backends.cpu.jit.tracing import emitting

_OF_NUMBA = {"range() arg 3 must not be zero": Problem.ZERO_STEP, "tuple index out of range": Problem.TUPLE_INDEX}
_OF_PYTHON = types.Function, types.NumberClass  # the callees that are neither routines nor traced


class _Convention(callconv.CPUCallConv):  # type: ignore[misc]
    """Where Numba would return a pickled exception, this returns a problem's number."""

    def return_user_exc(self, builder: Any, exc: Any, exc_args: Any = None, *_: Any, **__: Any) -> None:
        builder.ret(status_of(_OF_NUMBA.get(exc_args[0] if exc_args else "", Problem.OTHER)))

    def return_status_propagate(self, builder: Any, status: Any) -> None:
        builder.ret(status_of(Problem.OTHER))


class _Context(cpu.CPUContext):  # type: ignore[misc]
    call_conv = property(_Convention)


class _Lower(lowering.Lower):  # type: ignore[misc]
    def init(self) -> None:
        super().init()
        self.context.__class__ = _Context  # it is this function's own copy
        code = self.func_ir.func_id.code
        self._locals = {*code.co_varnames, *code.co_cellvars} - set(self.func_ir.arg_names)
        self._flags: dict[str, Any] = {}

    def lower_inst(self, inst: Any) -> None:
        """Keeps a flag for each variable that says whether it has been assigned. LLVM removes nearly all of them."""
        is_assignment = isinstance(inst, ir.Assign)
        if isinstance(inst, ir.Del) or (is_assignment and _is_merge(inst)):
            super().lower_inst(inst)
            return
        read = (variable for variable in inst.list_vars() if not (is_assignment and variable is inst.target))
        with emitting(self.builder):
            for name in sorted(self._locals.intersection(map(_name_of, read))):
                refuse(~Tile(self.builder.load(self._flag(name))), Problem.UNASSIGNED)
        super().lower_inst(inst)
        if is_assignment and (name := _name_of(inst.target)) in self._locals:
            self.builder.store(BOOL(1), self._flag(name))

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        with emitting(self.builder):
            if expr.op in ("binop", "inplace_binop"):
                self._check(expr.fn if expr.op == "binop" else expr.immutable_fn, (expr.lhs, expr.rhs), resty)
            elif expr.op == "call" and isinstance(callee := self.typeof(expr.func.name), _OF_PYTHON):
                self._check(getattr(callee, "typing_key", None), expr.args, resty)
        return super().lower_expr(resty, expr)

    def _flag(self, name: str) -> Any:
        if name not in self._flags:
            with self.builder.goto_entry_block():
                self._flags[name] = cgutils.alloca_once_value(self.builder, BOOL(0))
        return self._flags[name]

    def _check(self, function: Any, arguments: Sequence[Any], result: Any) -> None:
        match [self.typeof(argument.name) for argument in arguments]:
            case [types.Float()] if isinstance(result, types.Integer):
                x = self._load(arguments[0], types.float64)
                refuse(~((x >= float(result.minval)) & (x < float(result.maxval + 1))), Problem.NOT_AN_INTEGER)
            case [types.Integer() | types.Boolean(), types.Integer() | types.Boolean()]:
                right = self._load(arguments[1], types.int64)
                if function in (operator.floordiv, operator.mod, divmod):
                    refuse(right == 0, Problem.ZERO_DIVISOR)
                elif function in (operator.pow, pow):
                    refuse(right < 0, Problem.NEGATIVE_POWER)
                elif function in (operator.lshift, operator.rshift):
                    refuse((right < 0) | (right >= result.bitwidth), Problem.SHIFT)

    def _load(self, variable: Any, kind: Any) -> Tile:
        return Tile(self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), kind))


def _name_of(variable: Any) -> str:
    """Returns a variable's name in the source. Numba calls its later values `name.1`, `name.2` and so on."""
    return variable.name.partition(".")[0]


def _is_merge(assignment: Any) -> bool:
    """Tells whether Numba has written this assignment, to carry a variable, or the lack of one, to another block."""
    if isinstance(value := assignment.value, ir.Var):
        return _name_of(value) == _name_of(assignment.target)
    return isinstance(value, ir.Expr) and value.op in ("null", "undef")


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):  # type: ignore[misc]
    _name = "wootz_strict_lowering"
    lowering_class = _Lower


class Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [(_Lowering if step is NativeLowering else step, name) for step, name in manager.passes]
        manager.finalize()
        return [manager]
