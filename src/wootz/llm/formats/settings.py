"""The keys of a JSON file or a GGUF header, checked as they are read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from wootz.llm.formats.files import read_text

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}
_MOST = 2**31 - 1  # kernels count in int32
_SMALLEST, _LARGEST = 1e-37, 1e38  # and compute in float32
# Elsewhere a null is an absence. Here it turns off a family's window, cap or sharing of KV heads.
_OFF_IF_NULL = {"sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "num_key_value_heads"}


class Settings:
    """A null counts as absent, and a key without a default is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._stated = self.values.keys() | (values.keys() & _OFF_IF_NULL)
        self._asked: set[str] = set()

    def fill(self, defaults: Mapping[str, Any]) -> None:
        """For the keys that are left out."""
        self.values |= {key: value for key, value in defaults.items() if key not in self._stated}

    @classmethod
    def from_json(cls, path: Path | None) -> Self:
        text = read_text(path) if path else "{}"
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError(f"needs to hold a JSON object, got {values!r:.60}")
        return cls(values)

    def any(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        if key not in self.values and default is None:
            raise ValueError(f"has no {key}")
        return self.values.get(key, default)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if type(value := self.any(key, default)) is not kind:
            raise ValueError(f"{key} needs to be {_KINDS[kind]}, got {value!r:.60}")
        return value

    def size(self, key: str, default: int | None = None, most: int = _MOST) -> int:
        if not 1 <= (value := self.get(key, int, default)) <= most:
            bound = "at least 1" if value < 1 else f"at most {most}"
            raise ValueError(f"{key} needs to be {bound}, got {value!r:.60}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.any(key, default)) not in (int, float) or not value >= 0:
            raise ValueError(f"{key} needs to be a number of at least 0, got {value!r:.60}")
        if value and not _SMALLEST <= value <= _LARGEST:
            raise ValueError(f"{key} needs to be within the range of float32, got {value!r:.60}")
        return float(value)

    def ids(self, key: str) -> frozenset[int]:
        """No token id, one, or a list of them."""
        value = self.any(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise ValueError(f"{key} needs to be a token id or a list of them, got {value!r:.60}")
        return frozenset(ids)

    def allow(self, key: str, *implemented: Any) -> None:
        """Refuse any other value: ignoring it would change the result."""
        self._asked.add(key)
        if key in self.values and self.values[key] not in implemented:
            only = f" (only {' or '.join(map(repr, implemented))})" if implemented else ""
            raise ValueError(f"{key} = {self.values[key]!r:.60} is not supported{only}")

    def refuse_others(self, prefix: str) -> None:
        """Refuse each key with this prefix that has not been asked for."""
        for key in sorted(self.values.keys() - self._asked):
            if key.startswith(prefix):
                self.allow(key)
