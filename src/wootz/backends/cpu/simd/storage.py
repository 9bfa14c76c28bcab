"""These functions convert between the storage types and float32. Narrowing rounds to nearest, ties to even."""

import functools
import operator

from llvmlite import ir

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit.tile import (
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Element,
    Tile,
    as_tile,
    intrinsic,
    row_type,
)
from wootz.backends.cpu.jit.tracing import emit
from wootz.backends.cpu.simd.basics import absolute, branch, minimum, where
from wootz.backends.cpu.simd.lanes import any_of, join, split
from wootz.core.dtypes import DType, bfloat16, float16, float32, float64

_CONVERTS = TARGET.path == "avx512" and TARGET.has("avx512bf16") and TARGET.has("avx512dq")


def stored_as(dtype: DType) -> Element:
    """Returns the element in which a type is loaded and stored. A 16-bit float is moved as an integer."""
    if dtype in (float32, float64):
        return F32 if dtype == float32 else F64
    return {1: I8, 2: I16, 4: I32, 8: I64}[dtype.itemsize]


def widened(stored: Tile, dtype: DType) -> Tile:
    if dtype == bfloat16:
        return (stored.astype(I32, signed=False) << 16).view(F32)
    if dtype == float16:
        return _from_half_bits(stored) if TARGET.path == "portable" else stored.view(F16).astype(F32)
    return stored


def narrowed(x: Tile, dtype: DType) -> Tile:
    if dtype == bfloat16:
        if not (_CONVERTS and x.rows == 1 and x.width >= 16):
            return _to_bfloat16_bits(x)
        # The instruction flushes subnormals, and keeps a NaN's payload.
        rare = functools.reduce(operator.or_, map(_is_nan_or_subnormal, split(x, 16)))
        return branch(~any_of(rare), lambda: _to_bfloat16(x), lambda: _to_bfloat16_bits(x), likely=True)
    if dtype == float16:
        return _to_half_bits(x) if TARGET.path == "portable" else x.astype(F16).view(I16)
    return as_tile(x, stored_as(dtype))


def _is_nan_or_subnormal(vector: Tile) -> Tile:
    return Tile(intrinsic("llvm.x86.avx512.fpclass.ps.512", row_type(BOOL, 16), vector.value, I32(0x81 | 0x20)))


def _to_bfloat16(x: Tile) -> Tile:
    # As assembly, because llvmlite cannot name the intrinsic's bfloat16 vectors.
    signature = ir.FunctionType(row_type(I16, 16), [row_type(F32, 16)])
    return join([Tile(emit().asm(signature, "vcvtneps2bf16 $1, $0", "=v,v", [v.value], False)) for v in split(x, 16)])


def _to_bfloat16_bits(x: Tile) -> Tile:
    bits = x.view(I32)
    # A NaN's carry could reach the sign, or leave an infinity.
    return (where(x != x, 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(I16)


# Without a conversion instruction, LLVM would call a library function that the process may not have.


def _from_half_bits(stored: Tile) -> Tile:
    bits = stored.astype(I32, signed=False)
    size = bits & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, (size & 0) + ((255 - 31) << 23), (127 - 15) << 23)
    subnormal = (size.astype(F32) * 2.0**-24).view(I32)
    return (where(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16).view(F32)


def _to_half_bits(x: Tile) -> Tile:
    size = absolute(x)
    bits = size.view(I32)
    normal = minimum(0x7C00, (bits - ((127 - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13)
    subnormal = (size + 0.5).view(I32) & 0x7FF  # the sum's last place is 2^-24
    half = where(x != x, 0x7E00, where(size < 2.0**-14, subnormal, normal))
    return (half | x.view(I32) >> 16 & 0x8000).astype(I16)
