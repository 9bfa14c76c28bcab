"""This module has tiles' shapes, arithmetic beyond the operators, and run-time control flow for traced code."""

from collections.abc import Callable
from typing import Any, TypeVar

from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record, traced
from wootz.backends.cpu.jit.tile import BOOL, F32, I32, I64, Tile, as_tile, broadcast, intrinsic, row_type
from wootz.backends.cpu.jit.tracing import emit, flatten

# A scalar is a number in a routine, and a Tile or a Python number in traced code. No one type says that.
Int = Any
Float = Any
Bool = Any
Result = TypeVar("Result")


class Shape(Record):
    rows: int
    width: int


# These tiles have one row: of one element, of one register, and of two, which is a column of a panel.
SCALAR, VECTOR, PAIR = Shape(1, 1), Shape(1, LANES), Shape(1, 2 * LANES)
WIDE = Shape(1, 4 * LANES)  # four independent chains hide an instruction's latency
STEP = WIDE.width  # the elements that a row's `load` takes by default


@traced
def full(shape: Shape, value: Float) -> Tile:
    if not isinstance(shape, Shape):
        raise TypeError(f"shape needs to be a Shape, got {shape}")
    return as_tile(value, F32).expand(shape.rows, shape.width)


@traced
def zeros(shape: Shape) -> Tile:
    return full(shape, 0.0)


@traced
def to_float32(value: Float) -> Tile:
    """Rounds a number to float32. A routine's own float literals and arithmetic are float64."""
    return as_tile(value, F32)


def iota(width: int) -> Tile:
    """Returns the row 0, 1, 2, ... as int32."""
    return Tile(row_type(I32, width)(list(range(width))))


@traced
def where(condition: Tile, yes: Tile | Float, no: Tile | Float) -> Tile:
    if (condition := as_tile(condition)).element != BOOL:
        raise TypeError(f"where needs a comparison first, got {condition}")
    yes, no = broadcast(yes, no)
    if yes.width < condition.width and yes.is_float:
        yes, no = to_float32(yes), to_float32(no)
    rows, width = max(condition.rows, yes.rows), max(condition.width, yes.width)
    return Tile(*map(emit().select, *(tile.expand(rows, width).parts for tile in (condition, yes, no))))


@traced
def maximum(a: Tile | Float, b: Tile | Float) -> Tile:
    """Returns the larger of each pair, and `b` where either is NaN."""
    a, b = broadcast(a, b)
    return where(a > b, a, b)


@traced
def minimum(a: Tile | Float, b: Tile | Float) -> Tile:
    """Returns the smaller of each pair, and `b` where either is NaN."""
    a, b = broadcast(a, b)
    return where(a < b, a, b)


def elementwise(name: str, *values: Tile | Float) -> Tile:
    """Applies LLVM's built-in function of this name to each element."""
    rows = zip(*(tile.parts for tile in broadcast(*values)), strict=True)
    return Tile(*(intrinsic(f"llvm.{name}.{{}}", row[0].type, *row) for row in rows))


@traced
def fma(a: Tile | Float, b: Tile | Float, c: Tile | Float) -> Tile:
    """Computes `a * b + c` with one rounding, or on the portable path with two."""
    if TARGET.path == "portable":
        return a * b + c
    a, b, c = broadcast(a, b, c)
    return elementwise("fma", a, b, c) if a.is_float else a * b + c


@traced
def absolute(x: Tile) -> Tile:
    return elementwise("fabs", x) if (x := as_tile(x)).is_float else maximum(x, -x)


@traced
def fill_from(x: Tile, count: Int, fill: Float) -> Tile:
    """Returns `x` with `fill` in the columns from `count` on."""
    count = as_tile(count)
    return branch(count >= x.width, lambda: x, lambda: where(iota(x.width) < count, x, fill), likely=True)


def branch(condition: Tile, yes: Callable[[], Result], no: Callable[[], Result], likely: bool = False) -> Result:
    """Emits a run-time `yes() if condition else no()`."""
    builder, arms = emit(), []
    with builder.if_else(condition.value, likely=likely or None) as blocks:
        for block, arm in zip(blocks, (yes, no), strict=True):
            with block:
                tree, parts = flatten(arm())
                arms.append((parts, builder.block))
    merged = [builder.phi(kind) for kind in tree.kinds()]
    for parts, origin in arms:
        for phi, part in zip(merged, parts, strict=True):
            phi.add_incoming(part, origin)
    return tree.build(iter(merged))


def repeat(count: Tile, body: Callable[[Tile], object]) -> None:
    """Emits a run-time `for i in range(count): body(i)`."""
    builder = emit()
    before, test, inside, after = builder.block, *(builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(I64)
    builder.cbranch((Tile(index) < count).value, inside, after)
    builder.position_at_end(inside)
    body(Tile(index))
    index.add_incoming(I64(0), before)
    index.add_incoming((Tile(index) + 1).value, builder.block)
    builder.branch(test)
    builder.position_at_end(after)
