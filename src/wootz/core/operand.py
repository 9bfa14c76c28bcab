"""How an op declares its arrays, and the checks of types and shapes that follow from that."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from wootz.core.dtypes import FLOATS, INDICES, DType, boolean, float64, int64, one_of
from wootz.core.spec import Shape, Spec

LEADING = "..."


@dataclass(frozen=True, eq=False)
class Operand:
    """An array of an op, with a name for each of its axes.

    `axes` is a pattern such as "B, T, H, D". It may begin with "...", for any number of leading axes, and it may give
    forms of different ranks, as in "T, K or T, k, K". Within an op, axes of one name have one size.

    The checker takes sequences along "B" as independent, and where there is no "B", tokens along "T". An axis named
    "axis" is the one that the op's `axis` option picks.
    """

    axes: str = LEADING

    def form(self, ndim: int) -> list[str]:
        """Returns the axes' names in the form that has this rank, or else in the last form."""
        forms = [form.split(", ") for form in self.axes.split(" or ")]
        return next((form for form in forms if len(form) == ndim), forms[-1])


@dataclass(frozen=True, eq=False)
class Input(Operand):
    """An array that an op reads. It may be None if the op's function gives it a default."""

    dtypes: tuple[DType, ...] = FLOATS
    _: KW_ONLY
    broadcasts: bool = False  # it may lack the first axes, and have size 1 along any
    may_be_number: bool = False
    may_be_weight: bool = False
    in_place: bool = False  # an output may be this very array
    updated: bool = False  # the op writes it too, as with a cache or a recurrent state
    # These say what its integers mean, so that the checker can keep them valid when it cuts an axis.
    indexes: str | None = None  # they are positions along this axis, or negative for none
    limits: str | None = None  # each is how much of this axis is valid
    splits: str | None = None  # they are the lengths of consecutive runs along this axis; 1 each if absent

    @property
    def literal_type(self) -> DType | None:
        """The type that a number or a list becomes, if it may be one. Indices and masks always may."""
        if self.dtypes == INDICES:
            return int64
        if self.dtypes == (boolean,):
            return boolean
        return float64 if self.may_be_number else None


@dataclass(frozen=True, eq=False)
class Output(Operand):
    """An array that an op returns. An axis that no input has takes its size from the option of that name."""

    _: KW_ONLY
    dtype: DType | None = None  # by default, the type of the input named by `like`
    like: str | None = None  # by default, the first input
    converts: bool = True  # whether the caller may ask for another float type, or another index type
    when: str | None = None  # a flag among the options, without which there is no such output


class Extent(NamedTuple):
    """The size of a named axis, or the sizes of the leading axes."""

    sizes: Shape
    source: str  # the first input that has it


def measure(inputs: Mapping[str, Input], shapes: Mapping[str, Shape]) -> dict[str, Extent]:
    """Returns each axis's extent. It compares no sizes, so they may be torch's symbolic ones."""
    extents: dict[str, Extent] = {}
    for name, shape in shapes.items():
        form = inputs[name].form(len(shape))
        named = [axis for axis in form if axis != LEADING]
        leading = len(shape) - len(named)
        if inputs[name].broadcasts:
            continue
        if leading < 0 or (leading > 0 and LEADING not in form):
            raise _wrong_rank(name, inputs[name], shape)
        if LEADING in form:
            extents.setdefault(LEADING, Extent(shape[:leading], name))
        for axis, size in zip(named, shape[leading:], strict=True):
            extents.setdefault(axis, Extent((size,), name))
    return extents


def output_shape(output: Output, extents: Mapping[str, Extent], options: Mapping[str, Any]) -> Shape:
    pieces = [extents[axis].sizes if axis in extents else (options[axis],) for axis in output.axes.split(", ")]
    return sum(pieces, ())


def check_inputs(inputs: Mapping[str, Input], specs: Mapping[str, Spec]) -> dict[str, Extent]:
    """Raises unless each input has one of its types and fits its axes. Returns the axes' extents."""
    for name, spec in specs.items():
        if spec.dtype not in inputs[name].dtypes:
            raise TypeError(f"{name} needs type {one_of(inputs[name].dtypes)}, got {spec.dtype}")
    extents = measure(inputs, {name: spec.shape for name, spec in specs.items()})
    for name, spec in specs.items():
        check_shape = _check_broadcast if inputs[name].broadcasts else _check_match
        check_shape(name, spec.shape, inputs, extents)
    return extents


def _check_match(name: str, shape: Shape, inputs: Mapping[str, Input], extents: Mapping[str, Extent]) -> None:
    own = measure(inputs, {name: shape})
    for axis, extent in own.items():
        if extent.sizes != extents[axis].sizes:
            wanted = sum((extents[each].sizes for each in own), ())
            source = extents[axis].source
            why = source if inputs[source].axes == inputs[name].axes else _describe(axis, source)
            raise ValueError(f"{name} needs shape {wanted} to match {why}, got {shape}")


def _check_broadcast(name: str, shape: Shape, inputs: Mapping[str, Input], extents: Mapping[str, Extent]) -> None:
    form = inputs[name].form(len(shape))
    wanted: Shape = ()
    for axis in reversed(form):
        if axis in extents:
            wanted = extents[axis].sizes + wanted
        elif len(wanted) < len(shape):  # no other input has this axis, so any size will do
            wanted = (shape[-1 - len(wanted)], *wanted)
        else:
            raise _wrong_rank(name, inputs[name], shape)
    aligned = zip(reversed(shape), reversed(wanted), strict=False)
    if len(shape) > len(wanted) or any(size not in (1, full) for size, full in aligned):
        why = f"[{inputs[name].axes}]"
        if LEADING in form:
            source = extents[LEADING].source
            why = source if inputs[source].axes == LEADING else _describe(LEADING, source)
        raise ValueError(f"{name} needs to broadcast to {wanted} to match {why}, got {shape}")


def _describe(axis: str, source: str) -> str:
    return f"the leading axes of {source}" if axis == LEADING else f"the {axis} of {source}"


def _wrong_rank(name: str, operand: Operand, shape: Shape) -> ValueError:
    forms = operand.axes.replace(" or ", "] or [")
    return ValueError(f"{name} needs shape [{forms}], got {shape}")
