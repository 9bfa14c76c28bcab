"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from wootz.llm.text.grammar import JSON_OPTIONS

Schema = Mapping[str, Any]
ANY_TEXT = "/(?s:.*)/"
_MAX_SIZE = 2**21  # characters. References can make a small schema stand for a grammar of any size.
_MARK = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


class Lark:
    """Collects rules. Each method gives an expression, for use in further rules.

    `marks` has the ids of the tokenizer's added tokens, which a grammar can reach only by number.
    """

    def __init__(self, marks: Mapping[str, int]) -> None:
        self._marks = marks
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._size = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        self._count(body)
        if (body, options) not in self._names:
            self._names[body, options] = name = self.declare()
            self.define(name, body, options)
        return self._names[body, options]

    def declare(self) -> str:
        """Gives the name of a rule that is defined later, so that it can refer to itself."""
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, name: str, body: str, options: str = "") -> None:
        self._lines[int(name[1:]) - 1] = f"{name}{options}: {body}"

    def literal(self, text: str) -> str:
        self._count(text)
        words, plain = [], ""
        for part in _MARK.split(text):
            if part in self._marks:
                words += [quoted(plain)] if plain else []
                words.append(f"<[{self._marks[part]}]>")
                plain = ""
            else:
                plain += part
        return " ".join([*words, quoted(plain)] if plain or not words else words)

    def until(self, end: str, pattern: str = ANY_TEXT) -> str:
        """Matches text up to the first `end`, and that too, whether it comes as added tokens or spelled out."""
        spelled = self.rule(f"{pattern} {quoted(end)}", "[lazy]")
        if (tokens := self.literal(end)).startswith('"'):
            return spelled
        return self.rule(f"{spelled} | {self.rule(pattern)}? {tokens}")

    def json(self, schema: Schema, is_strict: bool) -> str:
        """Unless it is strict, keywords that llguidance lacks are passed over."""
        options = JSON_OPTIONS | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options}, ensure_ascii=False)}")

    def _count(self, text: str) -> None:
        self._size += len(text) + 16
        if self._size > _MAX_SIZE:
            raise ValueError(f"the schemas need a grammar of more than {_MAX_SIZE} characters")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"
