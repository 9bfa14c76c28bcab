"""One request's life: its body, its place in the queue, its generations, and its answer, whole or streamed."""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from wootz.llm import Model
from wootz.llm.generation import Generation
from wootz.llm.service import Service
from wootz.serve import limits
from wootz.serve.errors import ApiError, blaming_the_request, dumps, failure
from wootz.serve.metrics import Metrics
from wootz.serve.plan import Plan
from wootz.serve.protocol import JsonObject

KEEP_ALIVE = 10.0  # seconds of silence, after which a stream gets a comment, so that no client or proxy gives up
_WORKERS = 4  # threads that parse and tokenize. More would only share the GIL, and each keeps memory of its own.
_HUNG_UP = 499  # as nginx counts such a request
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_log = logging.getLogger("wootz.serve")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Served:
    """All requests share these."""

    model: Model
    name: str
    service: Service
    queue: limits.Queue
    metrics: Metrics
    workers: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(_WORKERS))

    async def in_thread(self, work: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        return await anyio.to_thread.run_sync(functools.partial(work, *arguments, **options), limiter=self.workers)


class Exchange(Response):
    """Does all the work while it is being sent, so that one block frees everything, however the request ends."""

    def __init__(self, served: Served, planner: Callable[[Model, bytes], Plan]) -> None:
        super().__init__()
        self._served, self._planner = served, planner
        self._start, self._status, self._has_begun = time.monotonic(), _HUNG_UP, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            with self._served.queue.places(1):  # before the body, which bounds the memory that bodies take
                body = await _read_body(Request(scope, receive))
                await _until_hang_up(receive, functools.partial(self._answer, body))
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ApiError):
                _log.exception("a request failed")
            error.__traceback__ = error.__context__ = None  # their cycles would keep the body until a full collection
            refusal = error if isinstance(error, ApiError) else failure()
            self._status = refusal.status
            if self._has_begun:
                await send({"type": "http.response.body", "body": _event(refusal.body).encode()})
            else:
                await refusal.response()(scope, receive, send)
        finally:
            self._served.metrics.count_request(scope["route"].path, self._status, time.monotonic() - self._start)

    async def _answer(self, body: bytes) -> None:
        served = self._served
        plan = await served.in_thread(self._planner, served.model, body)
        limits.require_choices(len(plan.jobs), served.queue.size)
        head = {"id": plan.kind.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": served.name}
        with served.queue.places(len(plan.jobs) - 1), contextlib.closing(_Run(served, plan, self._start)) as run:
            await run.submit()
            await (self._stream if plan.request.stream else self._whole)(run, plan, head)

    async def _whole(self, run: "_Run", plan: Plan, head: JsonObject) -> None:
        while not run.has_ended:
            await run.next_entries()
        text = dumps(head | {"object": plan.kind.whole, "choices": run.whole(), "usage": run.usage()})
        await self._begin([(b"content-type", b"application/json"), (b"content-length", b"%d" % len(text))])
        await self._write(text, is_last=True)

    async def _stream(self, run: "_Run", plan: Plan, head: JsonObject) -> None:
        with_usage = plan.request.stream_options.include_usage
        head = head | {"object": plan.kind.chunk} | ({"usage": None} if with_usage else {})
        await self._begin(_STREAM_HEADERS)
        last = time.monotonic()
        while not run.has_ended:
            text = "".join(_event(head | {"choices": [entry]}) for entry in await run.next_entries())
            if text or time.monotonic() - last >= KEEP_ALIVE:
                await self._write(text or ": working\n\n")
                last = time.monotonic()
        usage = _event(head | {"choices": [], "usage": run.usage()}) if with_usage else ""
        await self._write(f"{usage}data: [DONE]\n\n", is_last=True)

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_begun = True

    async def _write(self, text: str, *, is_last: bool = False) -> None:
        message: Message = {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        with anyio.move_on_after(limits.PATIENCE) as wait:
            await self._send(message)
        if wait.cancelled_caught:
            raise ApiError(408, f"each piece of the answer needs to be read within {limits.PATIENCE:g} seconds")
        if is_last:
            self._status = 200


class _Run:
    """The generations of one request."""

    def __init__(self, served: Served, plan: Plan, start: float) -> None:
        self._served, self._plan, self._start = served, plan, start
        self._generations: list[Generation] = []
        self._news, self._has_news = asyncio.Event(), False

    @property
    def has_ended(self) -> bool:
        return all(generation.finish_reason for generation in self._generations)

    async def submit(self) -> None:
        notify = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._news.set)
        served = self._served
        for job in self._plan.jobs:
            with blaming_the_request():
                generation = await served.in_thread(served.service.submit, job.ids, notify=notify, **job.options)
            self._generations.append(generation)

    async def next_entries(self) -> list[JsonObject]:
        """Waits for the engine's next step, or a while, and gives what a stream would tell of it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE):
                await self._news.wait()
        self._news.clear()
        entries = []
        for index, (job, generation) in enumerate(zip(self._plan.jobs, self._generations, strict=True)):
            if generation.finish_reason:
                continue
            with blaming_the_request() if job.options.get("grammar") else contextlib.nullcontext():
                tokens = generation.read()
            if tokens or generation.finish_reason:
                entries += [{"index": index, **entry} for entry in job.choice.add(tokens, generation)]
            if tokens and not self._has_news:
                self._has_news = True
                self._served.metrics.first_token.observe(time.monotonic() - self._start)
        return entries

    def whole(self) -> list[JsonObject]:
        pairs = zip(self._plan.jobs, self._generations, strict=True)
        return [{"index": index, **job.choice.whole(generation)} for index, (job, generation) in enumerate(pairs)]

    def usage(self) -> JsonObject:
        prompt, cached, new = self._tokens()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def close(self) -> None:
        for generation in self._generations:
            generation.cancel()
        self._served.metrics.count_tokens(*self._tokens())

    def _tokens(self) -> tuple[int, int, int]:
        """Counts each prompt once, however many choices it has."""
        firsts = self._generations[:: self._plan.request.n]
        prompt, cached = sum(each.prompt_tokens for each in firsts), sum(each.cached_tokens for each in firsts)
        return prompt, cached, sum(each.new_tokens for each in self._generations)


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body needs to have at most {limits.MAX_BODY} bytes")
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(limits.PATIENCE):
        async for piece in request.stream():
            body += piece
            if len(body) > limits.MAX_BODY:
                raise too_large
        return bytes(body)
    raise ApiError(408, f"the body needs to come within {limits.PATIENCE:g} seconds", headers={"Connection": "close"})


async def _until_hang_up(receive: Receive, work: Callable[[], Awaitable[None]]) -> None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        group.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            await work()
            group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


def _event(data: JsonObject) -> str:
    return f"data: {dumps(data)}\n\n"
