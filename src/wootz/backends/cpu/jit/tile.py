"""A tile is the run-time value of traced code: a small matrix held in registers."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from wootz.backends.cpu.jit.places import is_library
from wootz.backends.cpu.jit.problems import Problem, return_if, status_of
from wootz.backends.cpu.jit.tracing import Leaf, emit

Element = Any  # one of the LLVM types below
BOOL, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}
_NOT_CONSTANT = "this value is known only at run time: use `where`, or branch and loop in a routine"


def bits_of(element: Element) -> int:
    return _FLOAT_BITS.get(element) or element.width


def row_type(element: Element, width: int) -> Any:
    return element if width == 1 else ir.VectorType(element, width)


def describe(kinds: Sequence[Any]) -> str:
    """Names a tile whose rows have these LLVM types, for a message."""
    element, width = getattr(kinds[0], "element", kinds[0]), getattr(kinds[0], "count", 1)
    name = "bool" if element == BOOL else f"{'float' if element in _FLOAT_BITS else 'int'}{bits_of(element)}"
    return name if len(kinds) * width == 1 else f"Tile[{len(kinds)}, {width}] of {name}"


def _float_for(integers: "Tile") -> Element:
    return F64 if integers.rows * integers.width == 1 else F32


def _conversion(source: Element, target: Element, signed: bool) -> str:
    """Names the LLVM instruction that converts between two elements."""
    is_wider = bits_of(target) > bits_of(source)
    if source in _FLOAT_BITS and target in _FLOAT_BITS:
        return "fpext" if is_wider else "fptrunc"
    if source in _FLOAT_BITS:
        return "fptosi"
    if target in _FLOAT_BITS:
        return "sitofp" if signed else "uitofp"
    if is_wider:
        return "sext" if signed else "zext"
    return "trunc"


def _arithmetic(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[..., "Tile"]:
    """Makes an operator of Tile from the names of LLVM's instructions for it."""

    def operator(self: "Tile", other: Any) -> "Tile":
        a, b = broadcast(other, self) if swapped else broadcast(self, other)
        if a.element == BOOL and on_floats:
            raise TypeError("a comparison's result is not a number: use `where`")
        if not on_integers and not a.is_float:
            a, b = a.astype(_float_for(a)), b.astype(_float_for(b))
        if a.is_float and not on_floats:
            raise TypeError(f"this operator needs integers or comparisons, got {a}")
        return Tile(*map(getattr(emit(), on_floats if a.is_float else on_integers), a.parts, b.parts))

    return operator


def _partial(instruction: str) -> Callable[..., "Tile"]:
    """Makes an operator that is wrong, or traps, on some integers. A user's code is tested for those as it runs."""

    def operator(self: "Tile", other: Any) -> "Tile":
        a, b = broadcast(self, other)
        if not a.is_float and not is_library(sys._getframe(1).f_code.co_filename):
            if instruction in ("shl", "lshr"):
                refuse((b < 0) | (b >= bits_of(b.element)), Problem.SHIFT)
            else:
                refuse(b == 0, Problem.ZERO_DIVISOR)
            if instruction != "shl":
                refuse((a | b) < 0, Problem.NEGATIVE_OPERAND)
        return _arithmetic(instruction)(a, b)

    return operator


def _comparison(symbol: str) -> Callable[..., Any]:
    def operator(self: "Tile", other: Any) -> "Tile":
        a, b = broadcast(self, other)
        on_floats = emit().fcmp_unordered if symbol == "!=" else emit().fcmp_ordered
        compare = on_floats if a.is_float else emit().icmp_signed
        return Tile(*(compare(symbol, x, y) for x, y in zip(a.parts, b.parts, strict=True)))

    return operator


class Tile(Leaf):
    """A tile has rows of equal width, and broadcasts as in NumPy. A scalar is a tile of one by one.

    Each row is one LLVM vector, which may span several registers but must be a power of two wide: LLVM takes any
    other apart into scalars. Integers are signed, but `>>` shifts in zeros, and `//` and `%` are for indices, which
    are never negative.
    """

    @property
    def kind(self) -> Any:
        return self.parts[0].type

    @property
    def element(self) -> Element:
        return getattr(self.kind, "element", self.kind)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def rows(self) -> int:
        return len(self.parts)

    @property
    def width(self) -> int:
        return getattr(self.kind, "count", 1)

    @property
    def value(self) -> Any:
        """Returns the LLVM value of a tile that has one row."""
        (only,) = self.parts
        return only

    def __str__(self) -> str:
        return describe([part.type for part in self.parts])

    def __getitem__(self, row: int) -> "Tile":
        return Tile(self.parts[row])

    def astype(self, element: Element, signed: bool = True) -> "Tile":
        if element == self.element:
            return self
        convert = getattr(emit(), _conversion(self.element, element, signed and self.element != BOOL))
        return Tile(*(convert(row, row_type(element, self.width)) for row in self.parts))

    def view(self, element: Element) -> "Tile":
        """Reads the same bits as other elements."""
        kind = row_type(element, self.width * bits_of(self.element) // bits_of(element))
        return Tile(*(emit().bitcast(row, kind) for row in self.parts))

    def take(self, columns: Sequence[int], other: "Tile | None" = None) -> "Tile":
        """Picks these columns of the tile, or of the tile with `other` to its right."""
        if len(columns) == 1:
            return Tile(*(emit().extract_element(row, I32(columns[0])) for row in self.parts))
        mask = ir.VectorType(I32, len(columns))(list(columns))
        pairs = zip(self.parts, (self if other is None else other).parts, strict=True)
        return Tile(*(emit().shuffle_vector(left, right, mask) for left, right in pairs))

    def expand(self, rows: int, width: int) -> "Tile":
        """Repeats a single row or a single column up to this shape."""
        if self.rows not in (1, rows) or self.width not in (1, width):
            raise ValueError(f"{self} does not broadcast to [{rows}, {width}]")
        tile = self
        if self.width != width:
            empty = ir.VectorType(self.element, 1)(None)
            tile = Tile(*(emit().insert_element(empty, row, I32(0)) for row in self.parts)).take([0] * width)
        return Tile(*tile.parts * (rows // self.rows))

    def signed_shift(self, bits: int) -> "Tile":
        """Shifts right, and shifts in the sign."""
        return _arithmetic("ashr")(self, bits)

    def __neg__(self) -> "Tile":
        return Tile(*map(emit().fneg, self.parts)) if self.is_float else 0 - self

    def __invert__(self) -> "Tile":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError(_NOT_CONSTANT)

    def __index__(self) -> int:
        raise TypeError(_NOT_CONSTANT)

    __add__, __radd__ = _arithmetic("add", "fadd"), _arithmetic("add", "fadd", swapped=True)
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __mul__, __rmul__ = _arithmetic("mul", "fmul"), _arithmetic("mul", "fmul", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _partial("udiv"), _partial("urem")
    __lshift__, __rshift__ = _partial("shl"), _partial("lshr")
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))


def as_tile(value: Any, element: Element | None = None) -> Tile:
    """Converts a tile or a Python number to a tile, of `element` if that is given."""
    if isinstance(value, Tile):
        return value.astype(element or value.element)
    if not isinstance(value, numbers.Real | np.generic):
        raise TypeError(f"this needs a tile or a number, got {type(value).__name__}")
    if element is None and isinstance(value, int):
        element = BOOL if isinstance(value, bool) else I64
    element = element or F64
    return Tile(element(float(value) if element in _FLOAT_BITS else int(value)))


def broadcast(*values: Any) -> list[Tile]:
    """Converts the values to tiles of one shape and element.

    Numbers yield to tiles, scalars to larger tiles, and integers to floats.
    """
    tiles = [value for value in values if isinstance(value, Tile)] or list(map(as_tile, values))
    leader = max(tiles, key=lambda tile: (tile.rows * tile.width > 1, tile.is_float, bits_of(tile.element)))
    rows, width = max(tile.rows for tile in tiles), max(tile.width for tile in tiles)
    is_promoted = not leader.is_float and any(_needs_float(value, leader.element) for value in values)
    return [
        as_tile(value, _float_for(leader) if is_promoted else leader.element).expand(rows, width) for value in values
    ]


def _needs_float(value: Any, integer: Element) -> bool:
    """Tells whether a value might not survive its conversion to these integers."""
    if isinstance(value, float | np.floating):
        return integer == BOOL or not (float(value).is_integer() and abs(value) < 2 ** (bits_of(integer) - 1))
    return isinstance(value, Tile) and value.is_float


def refuse(condition: Tile, problem: Problem) -> None:
    """Has the routine return with this problem if the condition holds in any element."""
    for mask in condition.view(ir.IntType(condition.width)).parts:
        return_if(emit().icmp_unsigned("!=", mask, mask.type(0)), status_of(problem))


def stack(tiles: Sequence[Tile]) -> Tile:
    """Puts the tiles' rows one below another."""
    return Tile(*(row for tile in tiles for row in tile.parts))


def intrinsic(name: str, result: Any, *arguments: Any) -> Any:
    """Calls one of LLVM's built-in functions. In the name of one that takes many types, `{}` stands for the type."""
    module, kinds = emit().module, [argument.type for argument in arguments]
    if "{}" in name:
        name = name.format("".join(filter(str.isalnum, str(kinds[0]))))
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, kinds), name)
    return emit().call(function, arguments)
