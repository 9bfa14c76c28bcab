"""The vocabulary of the case tables. A case is a recipe: its arrays are made only when it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import ml_dtypes
import numpy as np
from numpy.random import Generator

from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType, float16, float32, int64
from wootz.core.op import Op
from wootz.core.spec import Shape
from wootz.testing.layouts import DENSE, Layout
from wootz.testing.trial import Trial

T = TypeVar("T")

# Around every multiple of a vector (4, 8 or 16 lanes) and of an unrolled loop that kernels commonly use.
WIDTHS = (1, 2, *(size + step for size in (4, 8, 16, 32, 64, 128, 256, 1024) for step in (-1, 0, 1)))
VOCABULARIES = (49152, 151936)  # of SmolLM2 and of Qwen
# Ordered pairs of distinct types.
MIXES = [(a, b) for a in STORAGE for b in STORAGE if a != b]


@dataclass(frozen=True)
class Input:
    shape: Shape
    dtype: DType
    values: Callable[[Generator], Any]  # of any type, and of a shape that broadcasts; or a Weight
    layout: Layout = DENSE
    has_fixed_type: bool = False  # its type is not one that a user's `dtypes` selects

    def make(self, rng: Generator) -> Any:
        values = self.values(rng)
        if not isinstance(values, np.ndarray | np.generic):
            return values
        return np.ascontiguousarray(np.broadcast_to(values, self.shape), self.dtype).reshape(self.shape)

    def laid(self, layout: Layout) -> Self:
        return replace(self, layout=layout)

    def typed(self, dtype: DType) -> Self:
        return replace(self, dtype=dtype)

    def fixed(self) -> Self:
        return replace(self, has_fixed_type=True)

    def then(self, change: Callable[[HostArray], HostArray]) -> Self:
        return replace(self, values=lambda rng: change(self.values(rng)))

    def having(self, index: Any, value: Any) -> Self:
        def change(values: HostArray) -> HostArray:
            values = np.array(np.broadcast_to(values, self.shape), np.result_type(values, np.array(value)))
            values[index] = value
            return values

        return self.then(change)


class Case:
    """A call of an op. An output may be given as an Input, or as the name of the input that it is."""

    def __init__(
        self,
        kind: str,
        /,
        *,
        # Typed below, because mypy would match every unpacked dict of arguments against these.
        small: Any = True,
        expect: Any = None,
        support: Any = None,
        raises: Any = None,
        **arguments: Any,
    ) -> None:
        self.kind, self.arguments = kind, arguments
        self.small: bool = small  # whether the small mode runs it
        self.expect: Mapping[str, Any] = expect or {}  # literal values by output, to six decimals; NaN is any
        self.support: set[int] | None = support  # the ids that `sample` has to draw, all and no other
        self.raises: type[Exception] | None = raises

    @property
    def dtypes(self) -> set[DType]:
        values = self.arguments.values()
        named = {value.dtype for value in values if isinstance(value, Input) and not value.has_fixed_type}
        return {dtype for dtype in STORAGE if dtype in named | {self.arguments.get("out_dtype")}}

    def make(self, op: Op, rng: Generator) -> Trial:
        inputs = {name: value for name, value in self.arguments.items() if isinstance(value, Input)}
        with np.errstate(all="ignore"):
            arrays = {name: value.make(rng) for name, value in inputs.items()}
        return Trial(op, self.arguments | arrays, {name: value.layout for name, value in inputs.items()})


def sweep(values: Iterable[T]) -> Iterator[tuple[T, DType, bool]]:
    """Yields each value in each type, and whether the small mode runs that pair: it takes the types in turn."""
    for index, value in enumerate(values):
        for turn, dtype in enumerate(STORAGE):
            yield value, dtype, (index + index // 3) % 3 == turn


def normal(shape: Shape, dtype: DType, scale: float = 1.0, mean: float = 0.0) -> Input:
    return Input(shape, dtype, lambda rng: rng.standard_normal(shape, np.float32) * scale + mean)


def integers(shape: Shape, dtype: DType, low: int, high: int) -> Input:
    """Draws integers from `low` to `high`, both included. Sums of small ones are exact in any order."""
    return Input(shape, dtype, lambda rng: rng.integers(low, high + 1, shape))


def given(values: Any, dtype: DType = float32, shape: Shape | None = None) -> Input:
    """These very values, broadcast to `shape`."""
    return Input(np.shape(values) if shape is None else shape, dtype, lambda _: np.asarray(values))


def indices(values: Any, dtype: DType = int64) -> Input:
    return given(values, dtype)


def blank(shape: Shape, dtype: DType, layout: Layout = DENSE) -> Input:
    """Stands for an output."""
    return given(0, dtype, shape).laid(layout)


def outliers(shape: Shape, dtype: DType) -> Input:
    """One value in a hundred is a thousand times larger, as in a model's residual stream."""
    return Input(shape, dtype, lambda rng: rng.standard_normal(shape) * np.where(rng.random(shape) < 0.01, 1e3, 1))


def extreme_scales(dtype: DType) -> tuple[float, float]:
    """Returns a tiny and a huge magnitude: the ends of float16, or as far as float32 can square and sum."""
    return (1e-6, 4e3) if dtype == float16 else (1e-15, 1e15)


def every_value(dtype: DType) -> Input:
    """Every finite 16-bit value. For float32, those of bfloat16 with random low bits."""
    narrow = np.dtype(ml_dtypes.bfloat16) if dtype == float32 else dtype

    def values(rng: Generator) -> HostArray:
        patterns = np.arange(2**16, dtype=np.uint16).view(narrow).astype(float32)
        bits = np.where(np.isfinite(patterns), patterns, np.float32(0)).view(np.uint32)
        low_bits = rng.integers(0, 2**16, 2**16, np.uint32) if dtype == float32 else 0
        return (bits | low_bits).view(float32).reshape(256, 256)

    return Input((256, 256), dtype, values)
