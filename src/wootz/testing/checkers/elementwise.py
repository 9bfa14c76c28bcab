"""Checks the element-wise ops."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES, STORAGE, bfloat16, float16, float32, int32, int64
from wootz.ops.elementwise import ADD, COPY, GELU, GELU_MUL, MUL, SILU, SILU_MUL, SOFTCAP
from wootz.ops.formulas import rounded, wide
from wootz.testing import layouts
from wootz.testing.bounds import ELEMENTARY, EXP_FLOOR, Bound, exp_error, roundings
from wootz.testing.cases.case import MIXES, Case, Input, blank, every_value, given, integers, normal, sweep
from wootz.testing.cases.rows import Arguments, row_cases
from wootz.testing.checker import Alternatives, Checker, exactly
from wootz.testing.problem import Problem

_HIDDEN = (2560, 14336)


def _silu_cases() -> Iterator[Case]:
    yield from activation_cases(lambda x: {"x": x}, ("x",))


def _gelu_cases() -> Iterator[Case]:
    yield Case("basic", x=given([0, 1]), expect={"out": [0, 0.841192]})
    for dtype in STORAGE:
        for form in ({}, {"approximate": "none"}):
            large = given([-100, -12, 12, 100], dtype)
            yield Case("large-arguments", x=large, **form, expect={"out": [0, 0, 12, 100]})
    yield from activation_cases(lambda x: {"x": x}, ("x",))
    yield from _erf(lambda x: {"x": x})


def _silu_mul_cases() -> Iterator[Case]:
    yield Case("basic", gate=given([1, 0]), up=given([2, 2]), expect={"out": [1.462117, 0]})
    gate, up = _halves(given(1, float16, (2, 3420)), given(2, float16, (2, 3420)))
    yield Case("halves", gate=gate, up=up, expect={"out": 1.461914})
    yield from gated_cases()
    yield from _clamped()


def _clamped() -> Iterator[Case]:
    clamped = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
    yield Case(
        "clamped", gate=given([9, 0, 9]), up=given([9, 1, -9]), **clamped, expect={"out": [55.999625, 0, -41.999719]}
    )
    for options, dtype, small in sweep([clamped, {"alpha": 0.3}, {"limit": 0.5}, {"up_offset": -2.0}]):
        gate, up = normal((3, 150), dtype, 8), normal((3, 150), dtype, 8)
        yield Case("clamped", small=small, gate=gate.having((0, 1), np.nan), up=up.having((1, 2), np.nan), **options)


def _gelu_mul_cases() -> Iterator[Case]:
    yield from gated_cases()
    yield from _erf(_gate_and_up)


def _softcap_cases() -> Iterator[Case]:
    yield from activation_cases(lambda x: {"x": x, "cap": 30.0}, ("x",))
    for cap, dtype, small in sweep((0.1, 1.0, 50.0, 1e4)):
        yield Case("cap", small=small, x=normal((3, 150), dtype, 10), cap=cap)
    yield Case("non-finite", x=given([-np.inf, np.inf]), cap=5.0, expect={"out": [-5, 5]})


def activation_cases(call: Arguments, in_place: tuple[str, ...]) -> Iterator[Case]:
    yield from row_cases(call, in_place, _HIDDEN)
    for dtype in STORAGE:
        yield Case("range", **call(given(np.linspace(-110, 110, 1761), dtype)))
        yield Case("every-value", small=False, **call(every_value(dtype)))


def _erf(call: Arguments) -> Iterator[Case]:
    for width, dtype, small in sweep((5, 37, 2560)):
        yield Case("erf", small=small, **call(normal((3, width), dtype, 2)), approximate="none")
    for dtype in STORAGE:
        yield Case("erf", small=False, **call(every_value(dtype)), approximate="none")


def _gate_and_up(gate: Input) -> dict[str, Input]:
    return {"gate": gate, "up": normal(gate.shape, gate.dtype, 0.2)}


def _halves(first: Input, second: Input) -> tuple[Input, Input]:
    """As the two halves of one fused projection's rows."""
    width = first.shape[1]
    return first.laid(layouts.columns(0, 2 * width, "fused")), second.laid(layouts.columns(width, 2 * width, "fused"))


def gated_cases() -> Iterator[Case]:
    yield from activation_cases(_gate_and_up, ("gate", "up"))
    for width, dtype, small in sweep((37, 64, 2560)):
        gate, up = _halves(normal((3, width), dtype, 2), normal((3, width), dtype))
        yield Case("halves", small=small, gate=gate, up=up)
        yield Case("halves", small=small, gate=gate, up=up, out="gate")
    yield from _second_operand("gate", "up")


def _second_operand(first: str, second: str) -> Iterator[Case]:
    for layout, dtype, small in sweep((*layouts.FOR_INPUTS, layouts.FAR)):
        x = normal((3, 37), dtype)
        yield Case("strides", small=small, **{first: x, second: x.laid(layout)})
    for dtype, other in MIXES:
        yield Case("types", **{first: normal((3, 45), dtype), second: normal((3, 45), other)})
    for dtype in STORAGE:
        x = normal((3, 37), dtype)
        yield Case("non-finite", **{first: x, second: x.having(np.s_[1, [3, 36]], [np.nan, -np.inf])})


def _binary_cases() -> Iterator[Case]:
    yield from row_cases(lambda a: {"a": a, "b": normal(a.shape, a.dtype)}, ("a", "b"), (960, 4096))
    yield from _second_operand("a", "b")
    for shape, dtype, small in sweep([(37,), (3, 1), (2, 1, 37), (1, 1, 1), ()]):
        yield Case("broadcast", small=small, a=normal((2, 3, 37), dtype), b=normal(shape, dtype))
    for scalar, dtype, small in sweep((0.1, -3, 0.0, 1e5)):
        yield Case("scalar", small=small, a=normal((3, 37), dtype), b=scalar)
    for dtype in STORAGE:
        values = every_value(dtype)
        yield Case("every-value", small=False, a=values, b=values.then(lambda b: np.roll(b, 700)))


def _copy_cases() -> Iterator[Case]:
    yield from row_cases(lambda x: {"x": x}, ("x",), (960, 4096))
    for dtype, other in MIXES:
        yield Case("every-value", small=dtype != float32, x=every_value(dtype), out_dtype=other)
        specials = given([0.0, -0.0, np.inf, -np.inf, np.nan, 65504, 65519.996, 65520, 2**-25, 3.4e38], dtype)
        yield Case("specials", x=specials, out_dtype=other)
    # Their payload lies in the bits that a 16-bit type drops, or carries into the sign.
    nans = np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0x7FC00000], np.uint32).view(float32)
    for dtype, dropped in ((float16, 13), (bfloat16, 16)):
        yield Case("specials", x=given(np.tile(nans, 9)), out_dtype=dtype)
        yield Case("ties", x=_near_ties(dropped), out_dtype=dtype)
    for dtype in INDICES:
        for other in INDICES:
            yield Case("integers", x=integers((3, 37), dtype, -(2**31), 2**31 - 1), out=blank((3, 37), other))
    yield Case("integers", x=integers((3, 37), int64, -(2**62), 2**62).laid(layouts.TRANSPOSED))
    yield Case("integers", x=integers((3, 37), int32, -(2**31), 2**31 - 1).laid(layouts.PADDED))


def _near_ties(dropped: int) -> Input:
    """float32 values on, and one step to either side of, a tie of rounding the last `dropped` bits away."""

    def values(rng: Generator) -> HostArray:
        kept = rng.standard_normal(200, np.float32).view(np.uint32) >> dropped << dropped
        return (kept + (np.array([[-1], [0], [1]]) + (1 << dropped - 1))).astype(np.uint32).view(float32)

    return Input((3, 200), float32, values)


def _silu_bound(problem: Problem) -> list[Bound]:
    x, up = _argument_and_factor(problem)
    exact, alpha, steps = problem.exact(), problem.arguments.get("alpha", 1), 5
    if _is_clamped(problem):
        limit = problem["limit"] or np.inf
        x, up = alpha * np.minimum(x, limit), np.abs(np.clip(wide(problem["up"]), -limit, limit) + problem["up_offset"])
        steps += 1 + np.minimum(np.abs(x), 128) / (1 + np.exp(x))  # the offset is rounded, and so is exp's argument
    # An error in exp(-x) reaches 1 + exp(-x) in proportion to its share of that sum.
    relative = exp_error(x) / (1 + np.exp(x)) + roundings(steps)
    underflow = np.where(x < -80, np.minimum(np.abs(x), 128) / alpha * EXP_FLOOR, 0) + problem.tiny
    return [Bound.around(exact, np.abs(exact) * relative + underflow * up + problem.tiny)]


def _is_clamped(problem: Problem) -> bool:
    return problem.op is SILU_MUL and (problem["alpha"], problem["limit"], problem["up_offset"]) != (1, None, 0)


def _gelu_bound(problem: Problem) -> list[Bound]:
    x, up = _argument_and_factor(problem)
    exact = problem.exact()
    # 1 + tanh and 1 + erf cancel for negative x, so their error is relative to the 1. By -8 both are 0.
    cancelling = (ELEMENTARY + roundings(4)) * np.minimum(np.abs(x), 8) / 2
    error = np.abs(exact) * (ELEMENTARY + roundings(4)) + (cancelling + problem.tiny) * up + problem.tiny
    return [Bound.around(exact, error)]


def _argument_and_factor(problem: Problem) -> tuple[HostArray, HostArray | float]:
    """Returns the activation's argument, and the size of what multiplies its value."""
    if "gate" in problem.arguments:
        return wide(problem["gate"]), np.abs(wide(problem["up"]))
    return wide(problem["x"]), 1.0


def _softcap_bound(problem: Problem) -> list[Bound]:
    exact = problem.exact()
    return [Bound.around(exact, np.abs(exact) * (ELEMENTARY + roundings(5)) + (problem["cap"] + 1) * problem.tiny)]


def _conventions(problem: Problem, ours: list[Bound]) -> Alternatives:
    options = {name: problem[name] for name in problem.op.options}
    if options.get("approximate") == "tanh":
        yield 'the erf form of GELU, approximate="none"', problem.but(approximate="none")
    elif "approximate" in options:
        yield 'the tanh form of GELU, approximate="tanh"', problem.but(approximate="tanh")
    if _is_clamped(problem):
        yield "ignoring alpha, limit and up_offset", problem.but(alpha=1.0, limit=None, up_offset=0.0)
    elif "gate" in problem.arguments:
        gate, up = problem["gate"], problem["up"]
        yield "gate and up exchanged", problem.but(gate=up, up=gate)
        op, bound_of = (SILU, _silu_bound) if problem.op is SILU_MUL else (GELU, _gelu_bound)
        (bound,) = bound_of(Problem(op, {"x": gate} | (options if op is GELU else {}), problem.outputs))
        a, b = (rounded(end, gate.dtype) * wide(up) for end in (bound.low, bound.high))
        product = Bound(ours[0].exact, np.minimum(a, b), np.maximum(a, b))
        yield f"rounding the activation to {gate.dtype} before the product", [product]


SILU_CHECKER = Checker(SILU, _silu_cases, _silu_bound)
GELU_CHECKER = Checker(GELU, _gelu_cases, _gelu_bound, conventions=_conventions)
SILU_MUL_CHECKER = Checker(SILU_MUL, _silu_mul_cases, _silu_bound, conventions=_conventions)
GELU_MUL_CHECKER = Checker(GELU_MUL, _gelu_mul_cases, _gelu_bound, conventions=_conventions)
SOFTCAP_CHECKER = Checker(SOFTCAP, _softcap_cases, _softcap_bound)
ADD_CHECKER = Checker(ADD, _binary_cases, exactly)
MUL_CHECKER = Checker(MUL, _binary_cases, exactly)
COPY_CHECKER = Checker(COPY, _copy_cases, exactly)
