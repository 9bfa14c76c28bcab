"""These dot products take narrow values: int8 four to a 32-bit lane, and bfloat16 two. All paths are exact."""

from collections.abc import Iterable, Sequence

from llvmlite import ir

from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.jit import traced
from wootz.backends.cpu.jit.tile import BOOL, F32, I8, I16, I32, Tile, as_tile, intrinsic, row_type, stack
from wootz.backends.cpu.jit.tracing import emit
from wootz.backends.cpu.simd.basics import Shape, where
from wootz.backends.cpu.simd.lanes import join, split
from wootz.backends.cpu.simd.memory import Pointer

_BITS = 32 * TARGET.register_lanes
_VNNI = TARGET.has("avx512vnni") if TARGET.path == "avx512" else TARGET.path == "avx2" and TARGET.has("avxvnni")
_PAIRS = TARGET.path in ("avx2", "avx512") and not _VNNI
_SDOT = TARGET.path == "neon" and TARGET.has("dotprod")


def code_offset(bits: int) -> int:
    """Returns what to subtract from a code before `dot`.

    Only VNNI multiplies whole unsigned bytes without saturating.
    """
    return 128 if bits == 8 and not _VNNI else 0


def shifted_bytes(words: Tile, left: int) -> Tile:
    """Shifts left, or right for a negative count, and may carry bits into the next byte.

    NEON shifts single bytes, which often saves the mask that follows.
    """
    units = words.view(I8) if TARGET.path == "neon" else words
    return (units << left if left > 0 else units >> -left).view(I32)


def looked_up(table: Sequence[int], codes: Tile) -> Tile:
    """Replaces each byte of the words by that entry of a table of 4, 8 or 16 bytes."""
    if TARGET.path == "portable":  # each bit of a code chooses between two halves of what is left
        choices = [as_tile(entry, I8).expand(1, 4 * codes.width) for entry in table]
        for bit in range(len(table).bit_length() - 1):
            is_set = codes.view(I8) & 1 << bit != 0
            choices = [where(is_set, yes, no) for no, yes in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0].view(I32)
    names = {"avx512": "x86.avx512.pshuf.b.512", "avx2": "x86.avx2.pshuf.b", "neon": "aarch64.neon.tbl1.v16i8"}
    kind = row_type(I8, _BITS // 8)
    entries = kind(list(table) * (_BITS // 8 // len(table)))
    vectors = split(codes.view(I8), _BITS // 8)
    return join([Tile(intrinsic(f"llvm.{names[TARGET.path]}", kind, entries, v.value)) for v in vectors]).view(I32)


def dot(codes: Iterable[Tile], quads: Pointer, stride: int, bits: int, starts: Tile) -> Tile:
    """Returns at `[r, n]` the sum over i of the bytewise dot product of `codes[i][n]` and `quads[r * stride + i]`.

    Row r's sums begin at `starts[r]`. All are int32. The bytes of `quads` lie within ±127.
    """
    lanes, rows = TARGET.register_lanes, starts.rows
    # `pmaddubsw` gives 16-bit sums of two products. So many of them can be added before they could overflow.
    run = max(1, 0x7FFF // (2 * 127 * (2**bits - 1)))
    sums: dict[tuple[int, int], Tile] = {}
    pairs: dict[tuple[int, int], Tile] = {}

    def flush(r: int, v: int) -> None:
        sums[r, v] = _pinned(sums[r, v] + _add_pairs(pairs.pop((r, v))))

    of_rows = [(quads + r * stride).broadcasts(Shape(1, lanes), 0) for r in range(rows)]
    for i, tile in enumerate(codes):
        vectors = split(tile, lanes)
        for r, x in enumerate(map(next, of_rows)):
            for v, w in enumerate(vectors):
                if i == 0:
                    sums[r, v] = starts[r].expand(1, lanes)
                if not _PAIRS:
                    sums[r, v] = _dot_fours(sums[r, v], w, x)
                    continue
                product = _dot_pairs(w.view(I8), x.view(I8), signed=bits == 8)
                pairs[r, v] = _pinned(pairs[r, v] + product) if i % run else product
                if (i + 1) % run == 0:
                    flush(r, v)
    for r, v in list(pairs):  # the last run need not be full
        flush(r, v)
    return stack([join([sums[r, v] for v in range(len(vectors))]) for r in range(rows)])


@traced
def add_own_products(sums: Tile, quad: Tile) -> Tile:
    """Emits only the instructions that `dot` cannot do without, whose speed is the processor's int8 peak.

    Each row is one register. Its own bytes are the codes, so that no product can leave the caller's loop.
    """
    x = as_tile(quad, I32).expand(1, sums.width)

    def step(row: Tile) -> Tile:
        if _PAIRS:
            return (row.view(I16) + _dot_pairs(row.view(I8), x.view(I8), signed=False)).view(I32)
        return _dot_fours(row, row, x)

    return stack([step(sums[r]) for r in range(sums.rows)])


def dot_bfloat16(x: Tile, w: Tile, sums: Tile) -> Tile:
    """Computes `fma` of the words' high halves and then of their low ones, but flushes subnormals to zero."""
    x, w = (tile.expand(sums.rows, sums.width) for tile in (x, w))
    signature = ir.FunctionType(row_type(F32, 16), [row_type(F32, 16), *[row_type(I32, 16)] * 2])

    def vector(*tiles: Tile) -> Tile:
        # As assembly, because llvmlite cannot name the intrinsic's bfloat16 vectors.
        return Tile(emit().asm(signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [t.value for t in tiles], False))

    rows = zip(sums.parts, x.parts, w.parts, strict=True)
    return stack([join([*map(vector, *(split(Tile(part), 16) for part in row))]) for row in rows])


def _dot_fours(sums: Tile, w: Tile, x: Tile) -> Tile:
    """Adds to each 32-bit sum the products of its four bytes."""
    if _VNNI or _SDOT:
        name = f"llvm.x86.avx512.vpdpbusd.{_BITS}" if _VNNI else "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return Tile(intrinsic(name, sums.kind, sums.value, w.view(I8).value, x.view(I8).value))
    products = (w.view(I8).astype(I16) * x.view(I8).astype(I16)).astype(I32)
    return sum((products.take(range(i, products.width, 4)) for i in range(4)), sums)


def _dot_pairs(w: Tile, x: Tile, signed: bool) -> Tile:
    """Returns the 16-bit sums of the products of each two adjacent bytes."""
    if signed:  # the first factor is unsigned, so its sign moves to the second
        if TARGET.path == "avx2":
            x = Tile(intrinsic("llvm.x86.avx2.psign.b", x.kind, x.value, w.value))
        else:
            x = Tile(emit().select((w < 0).value, (-x).value, x.value))
        w = Tile(intrinsic("llvm.abs.{}", w.kind, w.value, BOOL(0)))
    name = "llvm.x86.avx2.pmadd.ub.sw" if TARGET.path == "avx2" else "llvm.x86.avx512.pmaddubs.w.512"
    return Tile(intrinsic(name, row_type(I16, w.width // 2), w.value, x.value))


def _add_pairs(pairs: Tile) -> Tile:
    """Returns the 32-bit sums of each two adjacent 16-bit sums."""
    name = "llvm.x86.avx2.pmadd.wd" if TARGET.path == "avx2" else "llvm.x86.avx512.pmaddw.d.512"
    ones = as_tile(1, I16).expand(1, pairs.width)
    return Tile(intrinsic(name, row_type(I32, pairs.width // 2), pairs.value, ones.value))


def pinned(x: Tile) -> Tile:
    """Makes LLVM finish a tile of vectors here, and begin no later load before. It only acts with AVX-512."""
    return stack([_pinned(x[r]) for r in range(x.rows)]) if TARGET.path == "avx512" else x


def _pinned(x: Tile) -> Tile:
    """Hides a sum from LLVM, which would regroup the additions until their terms no longer fit in registers."""
    return Tile(emit().asm(ir.FunctionType(x.kind, [x.kind]), "", "=v,0", [x.value], side_effect=True))
