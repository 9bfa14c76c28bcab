"""The keys of a JSON file or a GGUF header, checked as they are read."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from wootz.llm.formats.files import read_text

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}
_MOST = 2**31 - 1  # kernels count in int32
_SMALLEST, _LARGEST = 1e-37, 1e38  # and compute in float32
# Elsewhere a null is an absence. Here it turns off a family's window, cap, sharing of KV heads or latent queries.
_OFF_IF_NULL = {"sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "num_key_value_heads"}
_OFF_IF_NULL |= {"q_lora_rank"}


class Settings:
    """A null counts as absent, and a key without a default is required. Errors put `prefix` before a key."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.prefix, self.nulls = prefix, values.keys() - self.values.keys()
        self._stated = self.values.keys() | (values.keys() & _OFF_IF_NULL)
        self._asked: set[str] = set()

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

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def fill(self, defaults: Mapping[str, Any]) -> None:
        """Give values to the keys that are left out."""
        self.values |= {key: value for key, value in defaults.items() if key not in self._stated}

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """Give a view with some other values. What it is asked counts as asked here."""
        view = copy.copy(self)
        view.values = self.values | dict(values)
        return view

    def any(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        if key not in self.values and default is None:
            raise ValueError(f"has no {self.prefix}{key}")
        return self.values.get(key, default)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if type(value := self.any(key, default)) is not kind:
            self.needs(key, f"to be {_KINDS[kind]}", value)
        return value

    def size(self, key: str, default: int | None = None, most: int = _MOST, least: int = 1) -> int:
        if not least <= (value := self.get(key, int, default)) <= most:
            self.needs(key, f"to be at least {least}" if value < least else f"to be at most {most}", value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.any(key, default)) not in (int, float) or not value >= 0:
            self.needs(key, "to be a number of at least 0", value)
        if value and not _SMALLEST <= value <= _LARGEST:
            self.needs(key, "to be within the range of float32", value)
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            self.needs(key, "to be above 0", 0)
        return value

    def flags(self, key: str, default: list[bool]) -> list[bool]:
        """Read a truth value, or 0 or 1, for each layer."""
        values = self.get(key, list, default)
        if len(values) != len(default) or any(value not in (0, 1) for value in values):
            self.needs(key, f"true or false for each of {len(default)} layers", values)
        return [bool(value) for value in values]

    def ids(self, key: str) -> frozenset[int]:
        """Read no token id, one, or a list of them."""
        value = self.any(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            self.needs(key, "to be a token id or a list of them", value)
        return frozenset(ids)

    def needs(self, key: str, what: str, value: Any) -> NoReturn:
        raise ValueError(f"{self.prefix}{key} needs {what}, got {value!r:.60}")

    def ignore(self, *keys: str) -> None:
        """Accept any value of keys that do not change the result."""
        self._asked.update(keys)

    def allow(self, key: str, *implemented: Any) -> None:
        """Refuse any other value: ignoring it would change the result."""
        self._asked.add(key)
        if key in self.values and self.values[key] not in implemented:
            only = f" (only {' or '.join(map(repr, implemented))})" if implemented else ""
            raise ValueError(f"{self.prefix}{key} = {self.values[key]!r:.60} is not supported{only}")

    def unasked(self) -> list[str]:
        return sorted(self.values.keys() - self._asked)

    def refuse_unasked(self) -> None:
        for key in self.unasked():
            self.allow(key)
