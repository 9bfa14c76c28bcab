"""What an endpoint makes of a request: the generations to run, and how each becomes a choice of the answer."""

import math
from typing import Any, NamedTuple, Protocol

from wootz.llm import Model
from wootz.llm.generation import Generation, Token
from wootz.llm.text.messages import Variables
from wootz.llm.text.tokenizer import Prompt
from wootz.serve.protocol import JsonObject, Request

_NEVER = -9999.0  # OpenAI's log-probability for an impossible token. JSON has no infinity.


class Choice(Protocol):
    """Writes one generation as an entry of `choices`, but for its index."""

    def add(self, tokens: list[Token], generation: Generation) -> list[JsonObject]:
        """Takes the newest tokens, and gives the entries by which a stream tells of them."""

    def whole(self, generation: Generation) -> JsonObject:
        """Gives the entry of an answer that is not streamed, once the generation has ended."""


class Job(NamedTuple):
    ids: list[int]
    options: dict[str, Any]  # of `Service.submit`
    choice: Choice


class Kind(NamedTuple):
    """These are the words by which an answer says what it is."""

    id_prefix: str
    whole: str
    chunk: str


class Plan(NamedTuple):
    kind: Kind
    request: Request
    jobs: list[Job]  # `request.n` for each prompt


def encode(model: Model, prompt: Prompt, variables: Variables | None = None) -> list[int]:
    """Gives a prompt's ids. A refusal does not tell the client where the model's files lie."""
    tokenizer = model._tokenizer
    try:
        return tokenizer.encode(prompt, model.max_context - 1, variables)
    except ValueError as error:
        for file in (tokenizer._origin.template_file, tokenizer._origin.codec_file):
            if str(error).startswith(f"{file}: "):
                raise ValueError(str(error).removeprefix(f"{file}: ")) from None
        raise


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _NEVER


def token_name(spelling: bytes) -> str:
    """Part of a character is written as OpenAI does, so that two such tokens have two names."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
