"""What a request may ask of the server. docs/serving.md states each of these."""

import contextlib
from collections.abc import Iterator

from wootz.serve.errors import ApiError

MAX_BODY = 2**23  # bytes
MAX_NESTING = 64  # of JSON's arrays and objects
MAX_CONTAINERS = 2**16  # arrays and objects in a body. Each message, part or call takes time to check and render.
MAX_CHOICES = 128  # in a request: `n` times its prompts
MAX_TOOLS = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_TOP_LOGPROBS = 20
MAX_QUEUE = 256  # choices that run or wait, by default
PATIENCE = 60.0  # seconds in which a client has to send its body, or to take a piece of its answer


class Queue:
    """Counts the choices that run or wait. Only the event loop's thread uses it."""

    def __init__(self, size: int) -> None:
        self.size, self.taken = size, 0

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self.taken + count > self.size:
            message = f"the server is busy: it takes {self.size} choices at a time"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


def require_choices(count: int, most: int = MAX_CHOICES) -> None:
    if count > most:
        raise ApiError(400, f"n times the number of prompts needs to be at most {most}, got {count}", "n")
