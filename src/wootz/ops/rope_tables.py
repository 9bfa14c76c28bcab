"""The tables of angles that `rope` reads, with each kind of scaling."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import float32
from wootz.core.errors import prefixed
from wootz.core.memory import require_memory
from wootz.ops import require

_ROWS = 4096  # at a time, so that the angles in float64 take little memory


class _Plain(NamedTuple):
    """RoPE before its scaling."""

    frequencies: HostArray
    theta: float
    max_positions: int


def rope_tables(
    rotary_dim: int,
    max_positions: int,
    *,
    theta: float | None = None,
    scaling: Mapping[str, Any] | None = None,
) -> tuple[HostArray, HostArray]:
    """Returns `(cos, sin)` of `position * theta ** (-2i / rotary_dim)`: float32 `[max_positions, rotary_dim / 2]`.

    Angles are computed in float64. `scaling` is a transformers-style dict whose `rope_type` (or `type`) is
    "default", "linear", "llama3", "yarn", "proportional" or "longrope". The last takes its long factors if
    `max_positions` is past the original context. An attention factor is folded into the tables. `theta` defaults
    to the dict's `rope_theta`, else 10000.
    """
    with prefixed("rope_tables"):
        if (rotary_dim := require.integer("rotary_dim", rotary_dim, minimum=0)) % 2:
            raise ValueError(f"rotary_dim needs to be even, got {rotary_dim}")
        max_positions = require.integer("max_positions", max_positions, minimum=0)
        if not isinstance(scaling, Mapping | None):
            raise TypeError(f"scaling needs to be a dict, got {scaling!r}")
        settings = {key: value for key, value in (scaling or {}).items() if value is not None}
        base = _theta(theta, settings)
        kind = settings.get("rope_type", settings.get("type", None if "factor" in settings else "default"))
        rescale = _SCALINGS[require.choice("scaling's rope_type", kind, tuple(_SCALINGS))]
        plain = _Plain(base ** (-np.arange(0, rotary_dim, 2) / rotary_dim), base, max_positions)
        frequencies, amplitude = rescale(plain, settings)
        require_memory("the result", max_positions * rotary_dim * float32.itemsize)
    cos, sin = (np.empty((max_positions, len(frequencies)), float32) for _ in range(2))
    for start in range(0, max_positions, _ROWS):
        stop = min(start + _ROWS, max_positions)
        angles = np.outer(np.arange(start, stop), frequencies)
        cos[start:stop], sin[start:stop] = amplitude * np.cos(angles), amplitude * np.sin(angles)
    return cos, sin


def _theta(theta: float | None, settings: dict[str, Any]) -> float:
    stated = settings.get("rope_theta")
    if theta is not None and stated is not None and theta != stated:
        raise ValueError(f"theta needs to equal scaling's rope_theta, {stated}, got {theta}")
    return require.positive("theta", next(value for value in (theta, stated, 10000.0) if value is not None))


def _setting(settings: dict[str, Any], key: str, default: float | None = None) -> float:
    if key not in settings and default is None:
        raise ValueError(f"scaling needs the key {key!r}, got only {sorted(settings)}")
    return require.positive(f"scaling's {key}", settings.get(key, default))


def _llama3(plain: _Plain, settings: dict[str, Any]) -> tuple[HostArray, float]:
    """Slows the pairs that turn rarely within the original context, and blends by the number of turns."""
    low, high = _setting(settings, "low_freq_factor"), _setting(settings, "high_freq_factor")
    if high < low:
        raise ValueError(f"scaling's high_freq_factor needs to be at least {low}, got {high}")
    turns = _setting(settings, "original_max_position_embeddings") * plain.frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return plain.frequencies * (kept + (1 - kept) / _setting(settings, "factor")), 1.0


def _yarn(plain: _Plain, settings: dict[str, Any]) -> tuple[HostArray, float]:
    """Blends as llama3 does, but by the pair's index, and also sharpens attention."""
    frequencies, theta, _ = plain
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


def _proportional(plain: _Plain, settings: dict[str, Any]) -> tuple[HostArray, float]:
    """Turns only the first share of the pairs. Unlike with a shorter `rotary_dim`, pairs still span the whole head."""
    if (share := _setting(settings, "partial_rotary_factor", 1)) > 1:
        raise ValueError(f"scaling's partial_rotary_factor needs to be at most 1, got {share}")
    frequencies = plain.frequencies / _setting(settings, "factor", 1)
    frequencies[int(share * len(frequencies)) :] = 0
    return frequencies, 1.0


def _longrope(plain: _Plain, settings: dict[str, Any]) -> tuple[HostArray, float]:
    """Divides each frequency by its own factor, from one list within the original context and from another past it."""
    context, pairs = _setting(settings, "original_max_position_embeddings"), len(plain.frequencies)

    def factors(key: str) -> list[float]:
        if not isinstance(values := settings.get(key), list | tuple | np.ndarray) or len(values) != pairs:
            raise ValueError(f"scaling's {key} needs a number for each of {pairs} pairs, got {values!r:.60}")
        return [require.positive(f"scaling's {key}", value) for value in values]

    short, long = factors("short_factor"), factors("long_factor")
    frequencies = plain.frequencies / (long if plain.max_positions > context else short)
    if "attention_factor" in settings:
        return frequencies, _setting(settings, "attention_factor")
    if context <= 1:
        raise ValueError(f"scaling's original_max_position_embeddings needs to be above 1, got {context}")
    stretch = max(1, _setting(settings, "factor", max(1, plain.max_positions / context)))
    return frequencies, math.sqrt(1 + math.log(stretch) / math.log(context))


# Each gives the scaled frequencies, and the amplitude of the tables.
_SCALINGS: dict[str, Callable[[_Plain, dict[str, Any]], tuple[HostArray, float]]] = {
    "default": lambda plain, settings: (plain.frequencies, 1.0),
    "linear": lambda plain, settings: (plain.frequencies / _setting(settings, "factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
    "longrope": _longrope,
}
