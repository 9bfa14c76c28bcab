"""Memory whose type and extent a kernel knows: packed weights, scratch space, and the pool's words."""

import itertools
from collections.abc import Iterator
from typing import Any, Self

from llvmlite import ir

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit import Record, traced
from wootz.backends.cpu.jit.tile import I8, I32, I64, Tile, as_tile, intrinsic, row_type
from wootz.backends.cpu.jit.tracing import emit
from wootz.backends.cpu.simd.basics import SCALAR, Int, Shape
from wootz.backends.cpu.simd.storage import narrowed, stored_as, widened
from wootz.core.dtypes import DType, float32, int64


class Pointer(Record):
    """Indices count elements. Floats are widened to float32 on loading, and rounded on storing."""

    address: Int
    dtype: DType

    def __add__(self, elements: Int) -> Self:
        return self.replace(address=self.address + elements * self.dtype.itemsize)

    def cast(self, dtype: DType) -> Self:
        return self.replace(dtype=dtype)

    def load(self, index: Int, shape: Shape, stride: Int = None) -> Tile:
        """A tile whose rows lie `stride` elements apart, by default end to end."""
        stride = shape.width if stride is None else stride
        kind = row_type(stored_as(self.dtype), shape.width)
        rows = (emit().load(self._to(index + r * stride, kind), align=1) for r in range(shape.rows))
        return widened(Tile(*rows), self.dtype)

    def broadcasts(self, shape: Shape, stride: Int) -> Iterator[Tile]:
        """For each element in turn, a tile whose row r is filled with the element `r * stride` further on.

        Take them in fours: NEON multiplies by any lane of a register, so there one load serves four.
        """
        for index in itertools.count(0, 4):
            if TARGET.path == "neon":
                four = self.load(index, Shape(shape.rows, 4), stride)
                yield from (four.take([lane] * shape.width) for lane in range(4))
            else:
                column = Shape(shape.rows, 1)
                yield from (self.load(index + i, column, stride).expand(shape.rows, shape.width) for i in range(4))

    def store(self, index: Int, tile: Any, stride: Int = None) -> None:
        self._store_bits(index, narrowed(as_tile(tile), self.dtype), stride)

    def store_rounded(self, index: Int, tile: Tile) -> Tile:
        """Gives the values that it has stored."""
        self._store_bits(index, bits := narrowed(tile, self.dtype), None)
        return widened(bits, self.dtype)

    def _store_bits(self, index: Int, bits: Tile, stride: Int) -> None:
        stride = bits.width if stride is None else stride
        for r, row in enumerate(bits.parts):
            emit().store(row, self._to(index + r * stride, row.type), align=1)

    def __getitem__(self, index: Int) -> Any:
        value = self.load(index, SCALAR)
        return value if value.is_float else value.astype(I64)

    def __setitem__(self, index: Int, value: Any) -> None:
        self.store(index, value)

    def prefetch(self, index: Int, level: int = 2) -> None:
        """Start reading a line into the cache of that level. Any address will do.

        `level` is a compile-time constant. On Zen 4, a stream is much faster into the L2 cache than into the L1.
        """
        intrinsic("llvm.prefetch.p0", ir.VoidType(), self._to(index, I8), I32(0), I32(4 - level), I32(1))

    def _to(self, index: Int, kind: Any) -> Any:
        base = emit().inttoptr(self.address.value, stored_as(self.dtype).as_pointer())
        return emit().bitcast(emit().gep(base, [as_tile(index).value]), kind.as_pointer())


class Words(Pointer):
    """64-bit words that threads share. The methods are atomic, and sequentially consistent."""

    dtype: DType = int64

    def read(self, index: Int) -> Int:
        return Tile(emit().load_atomic(self._to(index, I64), "seq_cst", 8))

    def release(self, index: Int, value: Int) -> None:
        """A write that is only ordered after the earlier ones, and so need not wait for its cache line."""
        emit().store_atomic(as_tile(value).value, self._to(index, I64), "release", 8)

    def swap(self, index: Int, value: Int) -> Tile:
        return Tile(emit().atomic_rmw("xchg", self._to(index, I64), as_tile(value).value, "seq_cst"))

    def subtract(self, index: Int, value: Int) -> None:
        emit().atomic_rmw("sub", self._to(index, I64), value.value, "seq_cst")

    def change(self, index: Int, old: Int, new: Int) -> Tile:
        """Whether the word was `old`, and so is `new` now."""
        outcome = emit().cmpxchg(self._to(index, I64), old.value, new.value, "seq_cst", "seq_cst")
        return Tile(emit().extract_value(outcome, 1))


@traced
def words(address: Int) -> Words:
    return Words(address)


@traced
def local(shape: Shape) -> Pointer:
    """Room on the stack for a tile of float32."""
    builder = ir.IRBuilder()
    builder.position_at_start(emit().function.entry_basic_block)
    block = emit().block
    buffer = builder.alloca(ir.ArrayType(I32, shape.rows * shape.width))
    buffer.align = 4 * TARGET.register_lanes
    emit().position_at_end(block)
    return Pointer(Tile(emit().ptrtoint(buffer, I64)), float32)
