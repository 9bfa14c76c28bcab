"""Holds an answer to a JSON schema or a Lark grammar, through llguidance."""

import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wootz.backends import shelter
from wootz.core.arrays import HostArray
from wootz.core.errors import UnsupportedError
from wootz.llm.text import sandbox
from wootz.llm.text.tokenizer import Tokenizer, codec_errors

# Given any amount of white space, a small model may write nothing else.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}
_TRIAL_SECONDS, _TRIAL_MEMORY = 3.0, 2**30


class Grammars:
    """Compiles grammars for one vocabulary. Making this takes about a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        try:
            self._library = shelter.import_module("llguidance")
        except ImportError:
            raise UnsupportedError('json_schema needs llguidance: pip install "wootz[grammar]"') from None
        if not (ends := sorted(token for token in eos_ids if token < vocab_size)):
            raise ValueError("json_schema needs a model with an end-of-text token, and this one names none")
        self._vocab_size = vocab_size
        with codec_errors("json_schema cannot be used with this model's tokenizer"):
            size = max(vocab_size, tokenizer.codec.get_vocab_size())
            self._tokenizer = self._library.LLTokenizer(tokenizer.as_json(), n_vocab=size, eos_token=ends)

    def of_schema(self, schema: Any) -> "Grammar":
        if not isinstance(schema, Mapping):
            raise TypeError(f"json_schema needs to be a dict, got {schema!r:.60}")
        with codec_errors("json_schema needs to be JSON"):
            text = json.dumps(dict(schema), allow_nan=False)
            grammar = self._library.LLMatcher.grammar_from_json_schema(text, defaults=JSON_OPTIONS)
        return self._compiled("json_schema", grammar, is_strict=True)

    def of_lark(self, grammar: Any) -> "Grammar":
        if not isinstance(grammar, str):
            raise TypeError(f"grammar needs to be a string, got {grammar!r:.60}")
        return self._compiled("grammar", self._library.LLMatcher.grammar_from_lark(grammar), is_strict=False)

    def _compiled(self, name: str, grammar: str, is_strict: bool) -> "Grammar":
        _try_in_sandbox(name, grammar)
        matcher = self._library.LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # a grammar that allows nothing shows only here
        # A warning says that a part of it would be ignored, which a Lark grammar has asked for itself.
        warnings = matcher.get_grammar_warnings() if is_strict else []
        if problems := [matcher.get_error()] if matcher.is_error() else warnings:
            raise ValueError(f"{name} is not supported: {_cause(problems[0])}")
        return Grammar(matcher, self._vocab_size)


class Grammar:
    """Follows one answer. Once the grammar is complete, it allows only an end of text."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._start, self._vocab_size = matcher, vocab_size
        self._progress: tuple[Any, int] | None = None  # a matcher, and how many tokens it has taken

    def copy(self) -> "Grammar":
        """Give one for another answer."""
        return Grammar(self._start, self._vocab_size)

    def allowed(self, drawn: Sequence[int]) -> HostArray:
        # After an interrupt in here, it starts over.
        (matcher, taken), self._progress = self._progress or (self._start.deep_copy(), 0), None
        matcher.consume_tokens(list(drawn[taken:]))
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise ValueError(f"the grammar failed after {len(drawn)} new tokens: {_cause(matcher.get_error())}")
        self._progress = matcher, len(drawn)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)


def _try_in_sandbox(name: str, grammar: str) -> None:
    """A long chain of references overflows llguidance's stack, which would end this process."""
    try:
        with contextlib.suppress(sandbox.CannotStartError):
            sandbox.run("try_grammar", {"grammar": grammar}, seconds=_TRIAL_SECONDS, memory=_TRIAL_MEMORY)
    except ValueError as error:
        raise ValueError(f"{name} is too large to compile: {error}") from None


def _cause(message: str) -> str:
    """Leaves out the lines that quote the grammar, and the place in it, as no user has seen that."""
    lines = [re.sub(r"^at \d+\(\d+\): ", "", message.partition("\n")[0]), *re.findall(r"(?m)^error: (.*)", message)]
    return " ".join(lines)[:200]
