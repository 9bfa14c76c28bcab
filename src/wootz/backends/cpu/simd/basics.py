"""Shapes, arithmetic beyond the operators, and run-time control flow for traced code."""

from collections.abc import Callable
from typing import Any

from wootz.backends.cpu.isa import LANES, TARGET
from wootz.backends.cpu.jit import Record, traced
from wootz.backends.cpu.jit.tile import F32, I32, I64, Tile, as_tile, broadcast, intrinsic, row_type
from wootz.backends.cpu.jit.tracing import emit, flatten

Int = Any  # an integer in a routine; a scalar Tile or a Python integer in traced code
Float = Any


class Shape(Record):
    rows: int
    width: int


SCALAR, VECTOR, PAIR = Shape(1, 1), Shape(1, LANES), Shape(1, 2 * LANES)
WIDE = Shape(1, 4 * LANES)  # four independent chains hide an instruction's latency
STEP = WIDE.width


@traced
def full(shape: Shape, value: Float) -> Tile:
    return as_tile(value, F32).expand(shape.rows, shape.width)


@traced
def zeros(shape: Shape) -> Tile:
    return full(shape, 0.0)


@traced
def single(value: Float) -> Tile:
    """In float32. A routine's own float literals and arithmetic are float64."""
    return as_tile(value, F32)


def iota(width: int) -> Tile:
    return Tile(row_type(I32, width)(list(range(width))))


@traced
def where(condition: Tile, yes: Any, no: Any) -> Tile:
    yes, no = broadcast(yes, no)
    if yes.width < condition.width and yes.is_float:
        yes, no = single(yes), single(no)
    rows, width = max(condition.rows, yes.rows), max(condition.width, yes.width)
    return Tile(*map(emit().select, *(tile.expand(rows, width).parts for tile in (condition, yes, no))))


@traced
def maximum(a: Any, b: Any) -> Tile:
    """`b` where either is NaN."""
    a, b = broadcast(a, b)
    return where(a > b, a, b)


@traced
def minimum(a: Any, b: Any) -> Tile:
    """`b` where either is NaN."""
    a, b = broadcast(a, b)
    return where(a < b, a, b)


def elementwise(name: str, *values: Any) -> Tile:
    rows = zip(*(tile.parts for tile in broadcast(*values)), strict=True)
    return Tile(*(intrinsic(f"llvm.{name}.{{}}", row[0].type, *row) for row in rows))


@traced
def fma(a: Any, b: Any, c: Any) -> Tile:
    """`a * b + c`: with one rounding, or on the portable path with two."""
    return a * b + c if TARGET.path == "portable" else elementwise("fma", a, b, c)


@traced
def absolute(x: Tile) -> Tile:
    return elementwise("fabs", x)


@traced
def leading(x: Tile, count: Int, fill: Float) -> Tile:
    """`x` with `fill` in the columns from `count` on."""
    return branch(count >= x.width, lambda: x, lambda: where(iota(x.width) < count, x, fill), likely=True)


def branch(condition: Tile, yes: Callable[[], Any], no: Callable[[], Any], likely: bool = False) -> Any:
    """A run-time `yes() if condition else no()`."""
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
    """A run-time `for i in range(count): body(i)`."""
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
