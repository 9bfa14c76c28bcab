"""Between the storage types and float32. Narrowing rounds to nearest, ties to even."""

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit.tile import F16, F32, F64, I8, I16, I32, I64, Element, Tile, as_tile
from wootz.backends.cpu.simd.basics import absolute, minimum, where
from wootz.core.dtypes import DType, bfloat16, float16, float32, float64


def stored_as(dtype: DType) -> Element:
    return F32 if dtype == float32 else F64 if dtype == float64 else {1: I8, 2: I16, 4: I32, 8: I64}[dtype.itemsize]


def widened(stored: Tile, dtype: DType) -> Tile:
    if dtype == bfloat16:
        return (stored.astype(I32, signed=False) << 16).view(F32)
    if dtype == float16:
        return _from_half_bits(stored) if TARGET.path == "portable" else stored.view(F16).astype(F32)
    return stored


def narrowed(x: Tile, dtype: DType) -> Tile:
    if dtype == bfloat16:
        bits = x.view(I32)
        # A NaN's carry could reach the sign, or leave an infinity.
        return (where(x != x, 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(I16)
    if dtype == float16:
        return _to_half_bits(x) if TARGET.path == "portable" else x.astype(F16).view(I16)
    return as_tile(x, stored_as(dtype))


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
