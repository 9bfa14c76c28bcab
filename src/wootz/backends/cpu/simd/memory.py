"""Pointers address memory whose type and extent a kernel knows: packed weights, scratch space, and the pool's words."""

import itertools
from collections.abc import Iterator
from typing import Any, Self

from llvmlite import ir

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit import Record, traced
from wootz.backends.cpu.jit.tile import I8, I32, I64, Tile, as_tile, intrinsic, row_type
from wootz.backends.cpu.jit.tracing import emit
from wootz.backends.cpu.simd.basics import SCALAR, Float, Int, Shape
from wootz.backends.cpu.simd.storage import narrowed, stored_as, widened
from wootz.core.dtypes import DType, float32, int64


class Pointer(Record):
    """A pointer's indices count elements. Floats are widened to float32 on loading, and rounded on storing."""

    address: Int
    dtype: DType

    def __add__(self, elements: Int) -> Self:
        return self.replace(address=self.address + elements * self.dtype.itemsize)

    def cast(self, dtype: DType) -> Self:
        return self.replace(dtype=dtype)

    def afresh(self) -> Self:
        """Returns the same pointer, but LLVM will load through it again instead of keeping values in registers."""
        kind = self.address.kind
        return self.replace(
            address=Tile(emit().asm(ir.FunctionType(kind, [kind]), "", "=r,0", [self.address.value], False))
        )

    def load(self, index: Int, shape: Shape, stride: Int = None) -> Tile:
        """Loads a tile whose rows lie `stride` elements apart, by default end to end."""
        stride = shape.width if stride is None else stride
        kind = row_type(stored_as(self.dtype), shape.width)
        rows = (emit().load(self.llvm_pointer(index + r * stride, kind), align=1) for r in range(shape.rows))
        return widened(Tile(*rows), self.dtype)

    def broadcasts(self, shape: Shape, stride: Int) -> Iterator[Tile]:
        """Yields for each element in turn a tile whose row r is filled with the element `r * stride` further on.

        Take them in fours: NEON multiplies by any lane of a register, so there one load serves four.
        """
        for index in itertools.count(0, 4):
            if TARGET.path == "neon":
                four = self.load(index, Shape(shape.rows, 4), stride)
                yield from (four.take([lane] * shape.width) for lane in range(4))
            else:
                column = Shape(shape.rows, 1)
                yield from (self.load(index + i, column, stride).expand(shape.rows, shape.width) for i in range(4))

    def store(self, index: Int, tile: Tile | Float, stride: Int = None) -> None:
        self._store_bits(index, narrowed(as_tile(tile), self.dtype), stride)

    def store_rounded(self, index: Int, tile: Tile) -> Tile:
        """Stores a tile, and returns its values as they were rounded."""
        self._store_bits(index, bits := narrowed(tile, self.dtype), None)
        return widened(bits, self.dtype)

    def _store_bits(self, index: Int, bits: Tile, stride: Int) -> None:
        stride = bits.width if stride is None else stride
        for r, row in enumerate(bits.parts):
            emit().store(row, self.llvm_pointer(index + r * stride, row.type), align=1)

    def __getitem__(self, index: Int) -> Int | Float:
        value = self.load(index, SCALAR)
        return value if value.is_float else value.astype(I64)

    def __setitem__(self, index: Int, value: Int | Float) -> None:
        self.store(index, value)

    def prefetch(self, index: Int, level: int = 2) -> None:
        """Starts reading a line into the cache of that level. Any address will do.

        `level` is a compile-time constant. On Zen 4, a stream is much faster into the L2 cache than into the L1.
        """
        intrinsic("llvm.prefetch.p0", ir.VoidType(), self.llvm_pointer(index, I8), I32(0), I32(4 - level), I32(1))

    def claim(self, index: Int) -> None:
        """Starts taking a line from other cores, to write it. Stores that miss would wait for their lines in turn."""
        intrinsic("llvm.prefetch.p0", ir.VoidType(), self.llvm_pointer(index, I8), I32(1), I32(3), I32(1))

    def llvm_pointer(self, index: Int, kind: Any) -> Any:
        base = emit().inttoptr(self.address.value, stored_as(self.dtype).as_pointer())
        return emit().bitcast(emit().gep(base, [as_tile(index).value]), kind.as_pointer())


class Words(Pointer):
    """Threads share these 64-bit words. The methods are atomic, and sequentially consistent."""

    dtype: DType = int64

    def read(self, index: Int) -> Int:
        return Tile(emit().load_atomic(self.llvm_pointer(index, I64), "seq_cst", 8))

    def release(self, index: Int, value: Int) -> None:
        """Writes a word, ordered only after the earlier writes, so that it need not wait for its cache line."""
        emit().store_atomic(as_tile(value).value, self.llvm_pointer(index, I64), "release", 8)

    def swap(self, index: Int, value: Int) -> Tile:
        return Tile(emit().atomic_rmw("xchg", self.llvm_pointer(index, I64), as_tile(value).value, "seq_cst"))

    def compare_and_swap(self, index: Int, old: Int, new: Int) -> Tile:
        """Writes `new` if the word is `old`, and returns whether it was."""
        outcome = emit().cmpxchg(self.llvm_pointer(index, I64), old.value, new.value, "seq_cst", "seq_cst")
        return Tile(emit().extract_value(outcome, 1))


@traced
def words(address: Int) -> Words:
    return Words(address)


@traced
def local(shape: Shape) -> Pointer:
    """Reserves room on the stack for a tile of float32."""
    builder = ir.IRBuilder()
    builder.position_at_start(emit().function.entry_basic_block)
    block = emit().block
    buffer = builder.alloca(ir.ArrayType(I32, shape.rows * shape.width))
    buffer.align = 4 * TARGET.register_lanes
    emit().position_at_end(block)
    return Pointer(Tile(emit().ptrtoint(buffer, I64)), float32)


@traced
def spilled(tile: Tile) -> Pointer:
    """Stores a tile on the stack, so that a loop can pick its lanes."""
    kept = local(Shape(tile.rows, tile.width))
    kept.store(0, tile)
    return kept
