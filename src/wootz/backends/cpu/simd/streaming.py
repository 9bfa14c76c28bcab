"""A kernel whose arrays outgrow the cache writes past it, which saves reading each line of the result first."""

from llvmlite import ir

from wootz.backends.cpu.isa import LINE, TARGET
from wootz.backends.cpu.jit import traced
from wootz.backends.cpu.jit.tile import I32, Tile, intrinsic
from wootz.backends.cpu.jit.tracing import emit
from wootz.backends.cpu.simd.arrays import BYTE, FastRow, Row, type_code
from wootz.backends.cpu.simd.basics import STEP, Bool, Int, branch
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.storage import narrowed
from wootz.core.dtypes import STORAGE
from wootz.core.spec import Spec

_CACHE_BYTES = 32 << 20  # the most last-level cache that one core reaches on most processors
_AHEAD = 2048  # bytes


def outgrow_cache(*specs: Spec) -> bool:
    """Tells whether a call that passes over these arrays would push its own result out of the cache."""
    return sum(spec.size * spec.dtype.itemsize for spec in specs) >= _CACHE_BYTES


@traced
def write(to: Row, index: Int, tile: Tile, past_cache: Bool) -> None:
    """Stores a tile, past the cache if that is asked and the row allows it. Call `finish_writes` after the last."""
    if not (isinstance(to, FastRow) and TARGET.is_x86):
        to.store(index, tile)
        return
    [dtype] = [dtype for dtype in STORAGE if type_code(dtype) == to.code]
    bits, at = narrowed(tile, dtype), Pointer(to.address, dtype) + index
    alignment = min(LINE, tile.width * dtype.itemsize)

    def streamed() -> None:
        store = emit().store(bits.value, at.llvm_pointer(0, bits.kind), align=alignment)
        store.set_metadata("nontemporal", emit().module.add_metadata([I32(1)]))

    def cached() -> None:
        emit().store(bits.value, at.llvm_pointer(0, bits.kind), align=1)

    branch(past_cache & (at.address % alignment == 0), streamed, cached)


@traced
def finish_writes() -> None:
    """Orders this thread's writes past the cache before its report that the work is done."""
    if TARGET.is_x86:
        intrinsic("llvm.x86.sse.sfence", ir.VoidType())


@traced
def read_ahead(row: Row, index: Int) -> None:
    """Prefetches a tile further on in a fast row, or in the row that follows it."""
    if isinstance(row, FastRow):
        for offset in range(0, STEP * row.step, LINE):
            Pointer(row.address + index * row.step, BYTE).prefetch(_AHEAD + offset)
