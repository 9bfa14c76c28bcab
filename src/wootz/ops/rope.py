"""Rotary position embedding, and the tables of angles that it reads."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import float32, float64, int64
from wootz.core.errors import prefixed
from wootz.core.op import Checked, Op, Result
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.ops import formulas, require


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    *,
    interleaved: bool = False,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """Rotate pairs of channels of `x[..., H, D]`: `(a, b)` becomes `(a cos - b sin, b cos + a sin)`.

    `cos` and `sin` are `[max_positions, R]`, and `positions` broadcasts to `x.shape[:-2]`. Pair `i` is
    channels `(i, R + i)`, or `(2i, 2i + 1)` if `interleaved`. Channels from `2R` on pass through.
    """
    return run(ROPE, (x, cos, sin, positions, out), (interleaved,), backend)


def _check(x: Spec, cos: Spec, sin: Spec, positions: Spec, interleaved: Any) -> Checked:
    require.floats(x=x, cos=cos, sin=sin)
    require.indices(positions=positions)
    require.axes("x", x, "..., H, D")
    require.axes("cos", cos, "max_positions, rotary_dim / 2")
    require.shape("sin", sin, cos.shape, "cos")
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos needs at most {x.shape[-1] // 2} columns, half of x's D, got {cos.shape[1]}")
    require.broadcasts("positions", positions, x.shape[:-2], "the shape of x without H and D")
    return Checked((Result(x.shape, x.dtype),), {"interleaved": require.flag("interleaved", interleaved)})


def _check_positions(final: Collection[str], cos: HostArray, positions: HostArray) -> None:
    if "positions" in final:
        require.within("positions", positions, 0, len(cos) - 1, "the rows of cos")


def _rope(x: HostArray, cos: HostArray, sin: HostArray, positions: HostArray, interleaved: bool) -> HostArray:
    pairs = cos.shape[1]
    first = np.s_[..., 0 : 2 * pairs : 2] if interleaved else np.s_[..., :pairs]
    second = np.s_[..., 1 : 2 * pairs : 2] if interleaved else np.s_[..., pairs : 2 * pairs]
    c, s = (formulas.rows(table, positions)[..., None, :] for table in (cos, sin))
    y = np.array(x, float64)
    a, b = y[first], y[second]
    y[first], y[second] = a * c - b * s, b * c + a * s
    y[np.broadcast_to((positions < 0) | (positions >= len(cos)), x.shape[:-2])] = np.nan
    return y


ROPE = Op(
    rope,
    ("x", "cos", "sin", "positions"),
    ("interleaved",),
    _check,
    _rope,
    literals={"positions": int64},
    in_place=("x",),
    check_values=_check_positions,
)


def rope_tables(
    rotary_dim: int,
    max_positions: int,
    *,
    theta: float | None = None,
    scaling: Mapping[str, Any] | None = None,
) -> tuple[HostArray, HostArray]:
    """`(cos, sin)` of `position * theta ** (-2i / rotary_dim)`: float32 `[max_positions, rotary_dim / 2]`.

    Angles are computed in float64. `scaling` is a transformers-style dict whose `rope_type` (or `type`) is
    "default", "linear", "llama3" or "yarn"; YaRN's attention factor is folded into the tables. `theta`
    defaults to the dict's `rope_theta`, else 10000.
    """
    with prefixed("rope_tables"):
        if require.integer("rotary_dim", rotary_dim, minimum=0) % 2:
            raise ValueError(f"rotary_dim needs to be even, got {rotary_dim}")
        require.integer("max_positions", max_positions, minimum=0)
        if not isinstance(scaling, Mapping | None):
            raise TypeError(f"scaling needs to be a dict, got {scaling!r}")
        settings = {key: value for key, value in (scaling or {}).items() if value is not None}
        base = _theta(theta, settings)
        kind = settings.get("rope_type", settings.get("type", None if "factor" in settings else "default"))
        rescale = _SCALINGS[require.choice("scaling's rope_type", kind, tuple(_SCALINGS))]
        frequencies, amplitude = rescale(base ** (-np.arange(0, rotary_dim, 2) / rotary_dim), base, settings)
    angles = np.outer(np.arange(max_positions), frequencies)
    return (amplitude * np.cos(angles)).astype(float32), (amplitude * np.sin(angles)).astype(float32)


def _theta(theta: float | None, settings: dict[str, Any]) -> float:
    stated = settings.get("rope_theta")
    if theta is not None and stated is not None and theta != stated:
        raise ValueError(f"theta needs to equal scaling's rope_theta, {stated}, got {theta}")
    return require.positive("theta", next(value for value in (theta, stated, 10000.0) if value is not None))


def _setting(settings: dict[str, Any], key: str, default: float | None = None) -> float:
    if key not in settings and default is None:
        raise ValueError(f"scaling needs the key {key!r}, got only {sorted(settings)}")
    return require.positive(f"scaling's {key}", settings.get(key, default))


def _llama3(frequencies: HostArray, theta: float, settings: dict[str, Any]) -> tuple[HostArray, float]:
    """Slows the pairs that turn rarely within the original context, and blends by the number of turns."""
    low, high = _setting(settings, "low_freq_factor"), _setting(settings, "high_freq_factor")
    if high < low:
        raise ValueError(f"scaling's high_freq_factor needs to be at least {low}, got {high}")
    turns = _setting(settings, "original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return frequencies * (kept + (1 - kept) / _setting(settings, "factor")), 1.0


def _yarn(frequencies: HostArray, theta: float, settings: dict[str, Any]) -> tuple[HostArray, float]:
    """Like llama3, but blends by the pair's index, and also sharpens attention."""
    factor, pairs = _setting(settings, "factor"), len(frequencies)
    context = _setting(settings, "original_max_position_embeddings")
    if theta <= 1:
        raise ValueError(f"theta needs to be above 1 for yarn, got {theta}")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(context / (2 * math.pi * times)) / math.log(theta)

    start = pair_that_turns(_setting(settings, "beta_fast", 32))
    stop = pair_that_turns(_setting(settings, "beta_slow", 1))
    if settings.get("truncate", True):
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - start) / (stop - start or 0.001), 0, 1)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = sharpening(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = sharpening(_setting(settings, "mscale")) / sharpening(_setting(settings, "mscale_all_dim"))
    return frequencies * (1 - slowed + slowed / factor), _setting(settings, "attention_factor", amplitude)


# Each takes the plain frequencies, theta and the settings, and gives the frequencies and the tables' amplitude.
_SCALINGS: dict[str, Callable[[HostArray, float, dict[str, Any]], tuple[HostArray, float]]] = {
    "default": lambda frequencies, theta, settings: (frequencies, 1.0),
    "linear": lambda frequencies, theta, settings: (frequencies / _setting(settings, "factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
