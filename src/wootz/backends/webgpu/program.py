"""On WebGPU a call becomes a list of dispatches.

Each names its arrays and numbers, and the shader gets them by those names.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wootz.backends.gpu.temporaries import Temporaries
from wootz.backends.sizes import count_rows, has_vectors, is_aligned, leading
from wootz.core.dtypes import bfloat16, float16, float32, float64, int32, int64
from wootz.core.errors import UnsupportedError
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec

MAX_GRID = 65535
MAX_AXES = 4  # besides the last
WINDOW_ALIGNMENT = 256
KINDS = (float32, float16, bfloat16, float64, int32, int64)  # as in arrays.wgsl


class Traits(NamedTuple):
    """This is what planners know of an adapter."""

    has_subgroups: bool
    binding_bytes: int
    loop_turns: int
    # Systems end a submission that runs for seconds, and Metal does so without a word.
    submission_flops: int = 50 * 10**9
    converts_halves: bool = False  # whether WGSL's own conversions of float16 are exact

    @property
    def window_bytes(self) -> int:
        """An array may span so many bytes, wherever it starts."""
        return self.binding_bytes - 2 * WINDOW_ALIGNMENT


class View(NamedTuple):
    """A view says how a shader sees an array; arrays.wgsl makes the functions for each `access`."""

    access: str  # "vectors", "numbers", "bits", "words" or "quads"
    spec: Spec
    merges_axes: bool = True  # else they keep their places, for `at`
    is_constant: bool = False  # a Weight's memory, which no other binding of the dispatch writes

    def fields(self) -> list[int]:
        """Lists the fields of its `Array` in arrays.wgsl, but for the base."""
        spec = self.spec
        axes = leading(spec) if self.merges_axes else replace(spec, shape=spec.shape[:-1], strides=spec.strides[:-1])
        padding = MAX_AXES - axes.ndim
        sizes, strides = [*axes.shape[::-1], *[1] * padding], [*axes.strides[::-1], *[0] * padding]
        return [*sizes, *strides, spec.strides[-1], (*KINDS, spec.dtype).index(spec.dtype), axes.ndim]


class Binding(NamedTuple):
    """This is what a shader's text knows of one of its arrays."""

    name: str
    access: str
    type: str  # of its vectors; other accesses learn it at run time
    is_constant: bool


class Shader(NamedTuple):
    """This is all that a shader's text depends on."""

    file: str
    threads: int
    arrays: tuple[Binding, ...]
    numbers: tuple[tuple[str, str], ...]  # name and type
    options: tuple[tuple[str, Any], ...]


class Dispatch(NamedTuple):
    shader: Shader
    grid: tuple[int, int]
    views: tuple[View, ...]
    numbers: tuple[int | float, ...]  # the shader's, and then the number of the first group
    flops: int


class Program(Temporaries):
    """Shaders compute on whole, aligned vectors of four elements. Any other array passes through a padded copy."""

    def __init__(self, traits: Traits) -> None:
        super().__init__()
        self.traits = traits
        self.dispatches: list[Dispatch] = []

    def dispatch(
        self,
        file: str,
        groups: int,
        threads: int,
        arguments: Mapping[str, Any],
        turns: int = 0,
        flops: int = 0,
        **options: Any,
    ) -> None:
        """An argument is a View, a number, or None to omit it.

        `turns` bounds how often a thread goes round loops, and `flops` a group's work where that can be much.
        """
        views = {name: value for name, value in arguments.items() if isinstance(value, View)}
        numbers = {name: value for name, value in arguments.items() if isinstance(value, int | float)}
        for low, high in (view.spec.reach for view in views.values()):
            if high - low > self.traits.window_bytes:
                limit = self.traits.binding_bytes >> 20
                raise UnsupportedError(
                    f"binds less than {limit:,} MiB at once, and an array spans {(high - low) >> 20:,}"
                )
        if turns > self.traits.loop_turns:
            raise UnsupportedError("runs on a software adapter, which would end a loop this long too early")
        if max(groups * threads, *(value for value in numbers.values() if isinstance(value, int)), 0) >= 2**31:
            raise UnsupportedError("counts only to 2**31")
        arrays = tuple(
            Binding(name, view.access, view.spec.dtype.name if view.access == "vectors" else "", view.is_constant)
            for name, view in views.items()
        )
        types = tuple((name, "f32" if isinstance(value, float) else "u32") for name, value in numbers.items())
        shader = Shader(file, threads, arrays, types, tuple(options.items()))
        step = max(1, min(MAX_GRID, self.traits.submission_flops // flops) if flops else groups)
        for first in range(0, groups, step):
            count = min(step, groups - first)
            folds = ceil_div(count, MAX_GRID)
            grid = ceil_div(count, folds), folds
            self.dispatches.append(
                Dispatch(shader, grid, (*views.values(),), (*numbers.values(), first), count * flops)
            )

    def dispatch_threads(self, file: str, threads: int, arguments: Mapping[str, Any], **options: Any) -> None:
        """Dispatches a shader whose threads work alone."""
        self.dispatch(file, ceil_div(threads, 64), 64, arguments, **options)

    def padded(self, spec: Spec) -> Spec:
        """Reserves scratch space of the same shape, but with rows of whole vectors."""
        return self.scratch((*spec.shape[:-1], round_up(spec.shape[-1], 4)), spec.dtype)

    def words(self, count: int, access: str = "words") -> View:
        """Reserves scratch space for a shader's own 32-bit words."""
        return View(access, self.scratch((count,), int32))

    def vectors(self, spec: Spec, merges_axes: bool = True) -> View:
        """Views an array for reading whole vectors."""
        if not _is_direct(spec):
            self.move(spec, spec := self.padded(spec))
        return View("vectors", spec, merges_axes)

    @contextlib.contextmanager
    def writing(self, spec: Spec, merges_axes: bool = True, *, keeps: bool = False) -> Iterator[View]:
        """Views an array for the dispatches within the block to write.

        With `keeps`, they need not write every element.
        """
        target = spec
        if not _is_direct(spec):
            target = self.vectors(spec).spec if keeps else self.padded(spec)
        yield View("vectors", target, merges_axes)
        if target is not spec:
            self.move(target, spec)

    def numbers(self, spec: Spec | None, merges_axes: bool = True) -> View | None:
        """Views an array for reading single elements of any type."""
        if spec and not _has_elements(spec):
            self.move(spec, spec := self.scratch(spec.shape, spec.dtype))
        return View("numbers", spec, merges_axes) if spec else None

    @contextlib.contextmanager
    def writing_numbers(
        self, spec: Spec | None, merges_axes: bool = True, *, keeps: bool = False
    ) -> Iterator[View | None]:
        """Views an array of 32-bit elements as `writing` does, but for writing them one by one."""
        if spec is None or _has_elements(spec):
            yield self.numbers(spec, merges_axes)
            return
        target = self.scratch(spec.shape, spec.dtype)
        if keeps:
            self.move(spec, target)
        yield View("numbers", target, merges_axes)
        self.move(target, spec)

    def move(self, source: Spec, target: Spec, *, take: Spec | None = None, put: Spec | None = None) -> None:
        """Copies bits between any strides, or between the index types. A longer row is filled with zeros.

        Column i comes from column `take[i]` of the source, or goes to column `put[i]` of the target, unless that is -1.
        """
        if not target.size:
            return
        if max(leading(source).ndim, leading(target).ndim) > MAX_AXES:
            for i in range(target.shape[0]):
                self.move(_item(source, i), _item(target, i), take=take, put=put)
            return
        columns, order = (source if put else target).shape[-1], take or put
        arguments = {
            "source": View("words", source),
            "sink": View("bits", target),
            "order": order and View("words", order, is_constant=True),
            "rows": count_rows(target),
            "columns": columns,
            "width": source.shape[-1],
            "source_size": source.dtype.itemsize,
            "sink_size": target.dtype.itemsize,
        }
        self.dispatch_threads("move", count_rows(target) * columns, arguments, puts=put is not None)


def _is_direct(spec: Spec) -> bool:
    return has_vectors(4, spec) and leading(spec).ndim <= MAX_AXES


def _has_elements(spec: Spec) -> bool:
    return is_aligned(spec.expand_last(), spec.dtype.itemsize) and leading(spec).ndim <= MAX_AXES


def _item(spec: Spec, index: int) -> Spec:
    return replace(spec, shape=spec.shape[1:], strides=spec.strides[1:], offset=spec.offset + index * spec.strides[0])


def part(spec: Spec, axis: int, start: int, stop: int) -> Spec:
    """Returns the slice `start:stop` along an axis."""
    shape = list(spec.shape)
    shape[axis] = len(range(start, min(stop, shape[axis])))
    return replace(spec, shape=(*shape,), offset=spec.offset + start * spec.strides[axis])


def vectors_in(spec: Spec) -> int:
    return ceil_div(spec.shape[-1], 4)


def pack_numbers(numbers: tuple[int | float, ...]) -> list[int]:
    return [int(np.float32(x).view(np.uint32)) if isinstance(x, float) else int(x) for x in numbers]
