"""Cases of the element-wise ops and of softmax."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES, STORAGE, bfloat16, float16, float32, int32, int64
from wootz.testing import layouts
from wootz.testing.cases.case import MIXES, Case, Input, blank, every_value, given, integers, normal, sweep
from wootz.testing.cases.rows import Arguments, row_cases

_HIDDEN = (2560, 14336)
_VOCABULARIES = (49152, 151936)


def silu() -> Iterator[Case]:
    yield from _activation(lambda x: {"x": x}, ("x",))


def gelu() -> Iterator[Case]:
    yield Case("basic", x=given([0, 1]), expect={"out": [0, 0.841192]})
    for dtype in STORAGE:
        for form in ({}, {"approximate": "none"}):
            large = given([-100, -12, 12, 100], dtype)
            yield Case("large-arguments", x=large, **form, expect={"out": [0, 0, 12, 100]})
    yield from _activation(lambda x: {"x": x}, ("x",))
    yield from _erf(lambda x: {"x": x})


def silu_mul() -> Iterator[Case]:
    yield Case("basic", gate=given([1, 0]), up=given([2, 2]), expect={"out": [1.462117, 0]})
    gate, up = _halves(given(1, float16, (2, 3420)), given(2, float16, (2, 3420)))
    yield Case("halves", gate=gate, up=up, expect={"out": 1.461914})
    yield from _gated()


def gelu_mul() -> Iterator[Case]:
    yield from _gated()
    yield from _erf(_gate_and_up)


def softcap() -> Iterator[Case]:
    yield from _activation(lambda x: {"x": x, "cap": 30.0}, ("x",))
    for cap, dtype, small in sweep((0.1, 1.0, 50.0, 1e4)):
        yield Case("cap", small=small, x=normal((3, 150), dtype, 10), cap=cap)
    yield Case("non-finite", x=given([-np.inf, np.inf]), cap=5.0, expect={"out": [-5, 5]})


def _activation(call: Arguments, in_place: tuple[str, ...]) -> Iterator[Case]:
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


def _gated() -> Iterator[Case]:
    yield from _activation(_gate_and_up, ("gate", "up"))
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


def add_or_mul() -> Iterator[Case]:
    yield from row_cases(lambda a: {"a": a, "b": normal(a.shape, a.dtype)}, ("a", "b"), (960, 4096))
    yield from _second_operand("a", "b")
    for shape, dtype, small in sweep([(37,), (3, 1), (2, 1, 37), (1, 1, 1), ()]):
        yield Case("broadcast", small=small, a=normal((2, 3, 37), dtype), b=normal(shape, dtype))
    for scalar, dtype, small in sweep((0.1, -3, 0.0, 1e5)):
        yield Case("scalar", small=small, a=normal((3, 37), dtype), b=scalar)
    for dtype in STORAGE:
        values = every_value(dtype)
        yield Case("every-value", small=False, a=values, b=values.then(lambda b: np.roll(b, 700)))


def copy() -> Iterator[Case]:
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


def softmax() -> Iterator[Case]:
    yield from row_cases(lambda x: {"x": x}, ("x",), _VOCABULARIES)
    for (shape, axis), dtype, small in sweep([((37, 5), 0), ((2, 70, 3), 1), ((3, 2, 4, 2), -2), ((3, 9), 1)]):
        yield Case("axis", small=small, x=normal(shape, dtype, 3), axis=axis)
    for dtype in STORAGE:
        for mean in (-300, 300):
            yield Case("shifted", x=normal((3, 70), dtype, 3, mean))
        x = normal((4, 150), dtype, 3)
        yield Case("masked", x=x.having(np.s_[0, :130], -np.inf).having(np.s_[2, 1:], -np.inf))
        yield Case("masked", x=x.having(1, -np.inf))
    for width, dtype, small in sweep((4099, *_VOCABULARIES)):
        small = small and width < 5000
        # Each row counts every fourth id, so that one more or less shows in the logarithm too.
        counted = np.arange(width) % 4 == np.arange(4 if dtype == float32 else 1)[:, None]
        yield Case("integers", small=small, x=given(np.where(counted, 0, -np.inf), dtype))
        hot = np.s_[0, [0, width // 2, width - 2, width - 1]]
        yield Case("one-hot", small=small, x=given(-200, dtype, (1, width)).having(hot, [1, 2, 3, 2]))
    for rows in (255, 256):
        yield Case("batch", small=False, x=normal((rows, 4096), float32))
