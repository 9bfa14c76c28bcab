"""The routes, as an ASGI application."""

import contextlib
import time
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from wootz.llm import Model
from wootz.llm.service import Service
from wootz.ops import require
from wootz.serve.chat import plan_chat
from wootz.serve.completions import plan_completions
from wootz.serve.errors import ApiError
from wootz.serve.exchange import Exchange, Served
from wootz.serve.guard import Guard
from wootz.serve.limits import MAX_QUEUE, Queue
from wootz.serve.metrics import Metrics
from wootz.serve.protocol import JsonObject


def create_app(
    model: Model, name: str, *, api_key: str | None = None, is_local: bool = True, max_queue: int = MAX_QUEUE
) -> FastAPI:
    """Gives an ASGI application that serves the model under this name, during its lifespan.

    One that `is_local` answers only to the loopback address's names. `max_queue` choices may run or wait at a time.
    """
    if api_key is not None and not api_key.strip():
        raise ValueError("api_key needs at least one character, or to be None")
    queue = Queue(require.integer("max_queue", max_queue, minimum=1))
    name = name.encode(errors="replace").decode()  # a file's name need not be Unicode
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "wootz"}
    card["max_model_len"] = model.max_context  # where clients look for it, after vLLM
    _warm_up(model)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with Service(model) as service:
            app.state.served = Served(model, name, service, queue, Metrics(service, queue))
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, api_key=api_key, is_local=is_local)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
        return ApiError(error.status_code, message, headers=error.headers).response()

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(app.state.served, plan_chat)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(app.state.served, plan_completions)

    @app.get("/v1/models")
    async def models() -> JsonObject:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{id:path}", response_model=None)
    async def one_model(id: str) -> JsonObject | Response:
        unknown = ApiError(404, f"this server has only the model {name!r}", "model", "model_not_found")
        return card if id == name else unknown.response()

    @app.get("/health")
    async def health() -> JsonObject:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(app.state.served.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _warm_up(model: Model) -> None:
    """Loads or compiles the kernels of a decode step. A model without a tokenizer fails here."""
    model.generate([0], max_tokens=2)
