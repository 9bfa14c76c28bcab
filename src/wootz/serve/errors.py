"""Refusals and failures, in OpenAI's form."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import Response

from wootz.core.errors import USER_ERRORS
from wootz.llm.text.tokenizer import TooLongError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self._headers = status, headers
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return Response(dumps(self.body), self.status, self._headers, "application/json")


def failure() -> ApiError:
    """The cause goes only to the server's log."""
    return ApiError(500, "the server failed on this request")


@contextlib.contextmanager
def blaming_the_request(param: str | None = None) -> Iterator[None]:
    """Turns the model runner's refusals into answers of status 400."""
    try:
        yield
    except USER_ERRORS as error:
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        raise ApiError(400, str(error), param, code) from None
    except RecursionError:
        raise ApiError(400, "a schema's references are nested too deep", param) from None


def dumps(value: Any) -> str:
    """Gives ASCII, since some clients end a stream's line at any of Unicode's line separators."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
