"""These operations work across the columns of a tile."""

import operator
from collections.abc import Callable, Sequence

from llvmlite import ir

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit import traced
from wootz.backends.cpu.jit.tile import BOOL, I8, I32, I64, Tile, intrinsic, stack
from wootz.backends.cpu.jit.tracing import emit
from wootz.backends.cpu.simd.basics import maximum


def split(x: Tile, width: int) -> list[Tile]:
    """Cuts a tile into tiles of this width."""
    return [x.take(range(start, start + width)) for start in range(0, x.width, width)]


def join(tiles: Sequence[Tile]) -> Tile:
    """Puts tiles side by side. Their number is a power of two."""
    if len(tiles) == 1:
        return tiles[0]
    left, right = join(tiles[: len(tiles) // 2]), join(tiles[len(tiles) // 2 :])
    return left.take(range(2 * left.width), right)


def reduce(combine: Callable[[Tile, Tile], Tile], x: Tile, width: int = 1) -> Tile:
    """Reduces each row to `width` values, by halves."""
    while x.width > width:
        x = combine(*split(x, x.width // 2))
    return x


@traced
def row_sum(x: Tile) -> Tile:
    return reduce(operator.add, x)


@traced
def row_max(x: Tile) -> Tile:
    return reduce(maximum, x)


@traced
def bitmask(condition: Tile) -> Tile:
    """Returns an integer with a bit per column."""
    return condition.view(ir.IntType(condition.width)).astype(I64, signed=False)


@traced
def any_of(condition: Tile) -> Tile:
    while condition.width > TARGET.register_lanes:
        condition = operator.or_(*split(condition, condition.width // 2))
    return bitmask(condition) != 0


@traced
def count_of(condition: Tile) -> Tile:
    return Tile(intrinsic("llvm.ctpop.i64", I64, bitmask(condition).value))


@traced
def first_of(condition: Tile) -> Tile:
    """Returns the number of the first true column."""
    return Tile(intrinsic("llvm.cttz.i64", I64, bitmask(condition).value, BOOL(0)))


def _exchange(a: Tile, b: Tile, run: int) -> tuple[Tile, Tile]:
    """Returns the even runs of columns of `a` and `b` in turn, and likewise the odd runs."""
    even = [column + (a.width - run if column & run else 0) for column in range(a.width)]
    return a.take(even, b), a.take([column + run for column in even], b)


def _zip_fours(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """Interleaves within each four columns, which processors do most cheaply."""
    low = [(column & ~3) + column % 4 // 2 + column % 2 * a.width for column in range(a.width)]
    return a.take(low, b), a.take([column + 2 for column in low], b)


@traced
def transposed(square: Tile) -> Tile:
    rows = []
    for first in range(0, square.rows, 4):
        evens, odds = (
            _zip_fours(square[first], square[first + 2]),
            _zip_fours(square[first + 1], square[first + 3]),
        )
        rows += [*_zip_fours(evens[0], odds[0]), *_zip_fours(evens[1], odds[1])]
    run = 4
    while run < square.rows:
        for i in (i for i in range(square.rows) if not i & run):
            rows[i], rows[i + run] = _exchange(rows[i], rows[i + run], run)
        run *= 2
    return stack(rows)


def reduce_across(combine: Callable[[Tile, Tile], Tile], square: Tile) -> Tile:
    """Returns one row, whose column i is row i reduced."""
    rows, run = [square[i] for i in range(square.rows)], 1
    while len(rows) > 1:
        rows = [combine(*_exchange(a, b, run)) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        run *= 2
    return rows[0]


@traced
def row_sums_across(square: Tile) -> Tile:
    return reduce_across(operator.add, square)


@traced
def compressed(x: Tile, keep: Tile) -> Tile:
    """Returns one vector with the kept columns first, in order, and anything after them."""
    if TARGET.path != "avx2" or x.width != 8:
        name = "llvm.experimental.vector.compress.{}"
        return Tile(intrinsic(name, x.kind, x.value, keep.value, x.kind(ir.Undefined)))
    builder, orders = emit(), ir.VectorType(I8, 8)
    table = builder.module.globals.get("kept_first")
    if table is None:
        data = bytearray(i for mask in range(256) for i in sorted(range(8), key=lambda i: ~mask >> i & 1))
        table = ir.GlobalVariable(builder.module, ir.ArrayType(I8, len(data)), "kept_first")
        table.initializer, table.global_constant, table.linkage = table.value_type(data), True, "private"
    entry = builder.gep(builder.bitcast(table, orders.as_pointer()), [bitmask(keep).value])
    order = Tile(builder.load(entry, align=1)).astype(I32, signed=False)
    return Tile(intrinsic("llvm.x86.avx2.permps", x.kind, x.value, order.value))
