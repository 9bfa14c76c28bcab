"""A tool that a model may call, and what its JSON schema says about each argument."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from wootz.llm.text.lark import Lark, Schema

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_REFERENCE = re.compile(r'"\$ref": "#(?=["/])')
_MAX_DEPTH, _MAX_BRANCHES = 16, 4096  # references can make a small schema stand for any number
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "deprecated", "$schema", "$defs", "definitions"}


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool = False  # a grammar has to hold every keyword of the schema, or else refuse it

    def branches(self, schema: Any) -> list[Schema]:
        """Gives the alternatives that a part of the schema allows: each has a `const`, or else one `type`."""
        found = list(itertools.islice(self._branches(schema, _MAX_DEPTH), _MAX_BRANCHES + 1))
        if len(found) > _MAX_BRANCHES:
            raise ValueError(f"the schema of tool {self.name!r} has over {_MAX_BRANCHES} alternatives for one value")
        return found

    def _branches(self, part: Any, depth: int) -> Iterator[Schema]:
        if not depth:
            raise ValueError(f"the schema of tool {self.name!r} has over {_MAX_DEPTH} references in a row")
        part = part if isinstance(part, Mapping) else {}
        if inner := self._inner(part):
            for each in inner:
                yield from self._branches(self._joined(part, each), depth - 1)
        elif "const" in part:
            yield part
        elif part.get("enum") and isinstance(part["enum"], list):
            yield from ({"const": value} for value in part["enum"])
        else:
            types = part.get("type") or (["object"] if "properties" in part else _TYPES)
            yield from ({**part, "type": each} for each in (types if isinstance(types, list | tuple) else [types]))

    def _inner(self, part: Schema) -> list[Any] | None:
        """Gives the schemas that this one only points to."""
        if isinstance(reference := part.get("$ref"), str):
            self.require_only(part, "$ref")
            target: Any = self.parameters
            first, *path = reference.split("/")
            for step in path:
                target = {str(index): each for index, each in enumerate(target)} if isinstance(target, list) else target
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
            if first != "#" or target is None:
                raise ValueError(f"the schema of tool {self.name!r} refers to {reference!r:.60}, which is not in it")
            return [target]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(inner := part.get(keyword), list) and (keyword != "allOf" or len(inner) == 1):
                self.require_only(part, "anyOf", "allOf")
                return inner
        return None

    def _joined(self, outer: Schema, inner: Any) -> Schema:
        """An alternative also has the type and the properties that stand beside it."""
        inner = inner if isinstance(inner, Mapping) else {}
        joined = {"type": outer["type"], **inner} if "type" in outer else {**inner}
        if outer.keys() & {"properties", "required"}:
            (listed, required), (more, more_required) = self._members(outer), self._members(inner)
            joined |= {"properties": {**listed, **more}, "required": required + more_required}
        return joined

    def properties(self, schema: Schema) -> Iterator[tuple[str, Any, bool]]:
        """Yields the name and the schema of each of an object's properties, and whether it is required."""
        listed, required = self._members(schema)
        for name in dict.fromkeys([*listed, *required]):
            yield name, listed.get(name, {}), name in required

    def _members(self, schema: Schema) -> tuple[Schema, list[str]]:
        listed, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(listed, Mapping) and isinstance(required, list) and all(type(n) is str for n in required)):
            raise ValueError(f"tool {self.name!r} needs an object as 'properties' and a list of names as 'required'")
        return listed, required

    def require_only(self, schema: Schema, *keywords: str) -> None:
        if self.is_strict and (others := schema.keys() - _ANNOTATIONS - set(keywords)):
            raise ValueError(f"tool {self.name!r} is strict, but this model's format cannot hold it to {min(others)!r}")

    def json_rule(self, lark: Lark, schema: Schema) -> str:
        """Gives a rule for a part of the schema. That takes the whole along if it refers to other parts."""
        if schema is not self.parameters and _REFERENCE.search(as_json(schema)):
            whole = as_json({**schema, "$defs": {"whole": self.parameters}})
            schema = json.loads(_REFERENCE.sub(r"\g<0>/$defs/whole", whole))
        return lark.json(schema, self.is_strict)

    def string_pattern(self, schema: Schema) -> str:
        """Gives a regular expression for a string that is written without JSON's quotes and escapes."""
        self.require_only(schema, "minLength", "maxLength")
        return f"/(?s:.{{{self.counts(schema, 'minLength', 'maxLength')}}})/"

    def counts(self, schema: Schema, least: str, most: str, less: int = 0) -> str:
        """Gives two keywords' bounds as a regular expression writes them, each reduced by `less`."""
        bounds = [schema.get(least, 0), schema.get(most)]
        if not all(type(bound) is int and bound >= 0 for bound in bounds if bound is not None):
            raise ValueError(f"tool {self.name!r} needs whole numbers as {least!r} and {most!r}")
        return ",".join("" if bound is None else str(max(bound - less, 0)) for bound in bounds)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
