"""These are the instructions that the pool needs besides arithmetic."""

from llvmlite import ir

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit import traced
from wootz.backends.cpu.jit.tile import I8, I32, I64, Tile, as_tile, intrinsic
from wootz.backends.cpu.jit.tracing import emit
from wootz.backends.cpu.simd.basics import SCALAR, Int
from wootz.backends.cpu.simd.memory import local
from wootz.core.dtypes import int32


@traced
def call(address: Int, *arguments: Int) -> Tile:
    """Calls a C function of words, and gives the word that it returns, if any."""
    function = emit().inttoptr(address.value, ir.FunctionType(I64, [I64] * len(arguments)).as_pointer())
    return Tile(emit().call(function, [argument.value for argument in arguments]))


# Rounding, flushing and traps: their bits in the control register, and those bits' usual values.
_MODE_BITS, _USUAL_MODE = (0xFFC0, 0x1F80) if TARGET.is_x86 else (0xFFFFFFFF, 0)


@traced
def float_mode() -> Tile:
    """Returns this thread's floating-point mode, as its difference from IEEE's default. So it is usually 0."""
    if TARGET.is_x86:
        word = local(SCALAR).cast(int32)
        intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), word.llvm_pointer(0, I8))
        return word[0] & _MODE_BITS ^ _USUAL_MODE
    return Tile(intrinsic("llvm.aarch64.get.fpcr", I64)) & _MODE_BITS if TARGET.path == "neon" else as_tile(0)


@traced
def set_float_mode(mode: Tile) -> None:
    if TARGET.is_x86:
        word = local(SCALAR).cast(int32)
        word[0] = mode ^ _USUAL_MODE
        intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), word.llvm_pointer(0, I8))
    elif TARGET.path == "neon":
        intrinsic("llvm.aarch64.set.fpcr", ir.VoidType(), mode.value)


@traced
def fence() -> None:
    emit().fence("seq_cst")


@traced
def pause() -> None:
    """Tells the processor that this is a spin loop."""
    if TARGET.is_x86:
        intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    elif TARGET.path == "neon":
        intrinsic("llvm.aarch64.hint", ir.VoidType(), I32(1))
