"""The keys of a JSON file or a GGUF header, checked as they are read."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Settings:
    """A null counts as absent, and a key without a default is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._stated = set(values)
        self._asked: set[str] = set()

    def fill(self, defaults: Mapping[str, Any]) -> None:
        """For the keys that are left out. Here a null is no absence: it turns a default window or cap off."""
        self.values |= {key: value for key, value in defaults.items() if key not in self._stated}

    @classmethod
    def from_json(cls, path: Path | None) -> Self:
        try:
            values = json.loads(path.read_bytes()) if path else {}  # from bytes, it allows a byte-order mark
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

    def size(self, key: str, default: int | None = None, most: float = math.inf) -> int:
        if not 1 <= (value := self.get(key, int, default)) <= most:
            raise ValueError(f"{key} needs to be {'at least 1' if value < 1 else f'at most {most}'}, got {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.any(key, default)) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"{key} needs to be a number of at least 0, got {value!r:.60}")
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
