"""The HTTP API, on Starlette and uvicorn."""

import asyncio
import hmac
import ipaddress
import json
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.serving.job import Job, Json
from jmodels_cli.serving.requests import MAX_BODY_BYTES, ApiError, as_api_errors, parse_json
from jmodels_cli.serving.routes import ROUTES, prepare

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Any, status: int = 200) -> Response:
    """As ASCII, since an error may quote half of a surrogate pair."""
    return Response(json.dumps(body), status, ERROR_HEADERS.get(status), "application/json")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guards:
    def __init__(self, app: ASGIApp, checks_host: bool, api_key: str | None) -> None:
        self._app, self._checks_host, self._api_key = app, checks_host, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope["path"], Headers(scope=scope))
        app = json_response(error.body(), error.status) if error else self._app
        await app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        # A web page can point a name of its own at 127.0.0.1, and then read our answers.
        if self._checks_host and not is_loopback(_host_name(headers.get("host", ""))):
            return ApiError("the Host header must name this machine's loopback", status=403)
        if self._api_key is not None and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                return ApiError(
                    "the API key is missing or wrong", status=401, code="invalid_api_key"
                )
        return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


BODY_SECONDS = 60
EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Completions:
    """An ASGI app for the routes that generate. Each running request has a thread, and the model's
    scheduler batches them."""

    def __init__(self, model: LoadedModel, name: str, parallel: int, queue: int) -> None:
        self._model, self._name, self._threads = model, name, ThreadPoolExecutor(parallel)
        self._most, self._open = parallel + queue, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._open >= self._most:
                raise ApiError(
                    "the queue is full; try again soon", status=429, code="rate_limit_exceeded"
                )
            self._open += 1
            try:
                with suppress(ClientDisconnect):
                    await self._serve(scope, receive, send)
            finally:
                self._open -= 1
        except ApiError as error:
            await json_response(error.body(), error.status)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await asyncio.wait_for(_read_body(request), BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(f"the body took over {BODY_SECONDS} seconds", status=408) from None
        job = await asyncio.to_thread(
            lambda: prepare(self._model, self._name, scope["path"], parse_json(body))
        )
        answering = asyncio.create_task(self._answer(job, scope, receive, send))
        # With the body read, all that can come is the end of the connection.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            job.abort()
            answering.cancel()
            leaving.cancel()

    async def _answer(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        if not job.is_streamed:
            async for response in self._computed(lambda: [job.whole()]):
                await json_response(response)(scope, receive, send)
            return

        async def event(data: str, more: bool = True) -> None:
            await send(
                {
                    "type": "http.response.body",
                    "body": f"data: {data}\n\n".encode(),
                    "more_body": more,
                }
            )

        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            async for chunk in self._computed(job.chunks):
                await event(json.dumps(chunk))
                # With chunks waiting, nothing else lets a disconnect be seen.
                await asyncio.sleep(0)
        except ApiError as error:
            await event(json.dumps(error.body()))
        await event("[DONE]", more=False)

    async def _computed(self, produce: Callable[[], Iterable[Json]]) -> AsyncIterator[Json]:
        """A slow reader never holds a thread up: what waits for it is bounded by max_tokens."""
        loop, items = asyncio.get_running_loop(), asyncio.Queue[Json | None]()

        def work() -> None:
            with as_api_errors(500):
                for item in produce():
                    loop.call_soon_threadsafe(items.put_nowait, item)

        working = loop.run_in_executor(self._threads, work)
        working.add_done_callback(lambda _: items.put_nowait(None))
        try:
            while (item := await items.get()) is not None:
                yield item
            await working
        finally:
            working.cancel()


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(f"the body is over the limit of {MAX_BODY_BYTES} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


@dataclass(frozen=True)
class Service:
    name: str
    parallel: int
    queue: int
    api_key: str | None
    origins: tuple[str, ...]


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:
        raise JModelsError(f"cannot listen on {host} port {port}: {error}") from None


def serve(model: LoadedModel, service: Service, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests that were accepted finish."""
    app = _app(model, service, checks_host=is_loopback(listener.getsockname()[0]))
    config = uvicorn.Config(app, log_level="error", lifespan="off", ws="none", server_header=False)
    # uvicorn raises the signal again once it is done, and a clean stop is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    (server := uvicorn.Server(config)).run([listener])


def _app(model: LoadedModel, service: Service, checks_host: bool) -> ASGIApp:
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jmodels",
    }

    def constant(path: str, body: object) -> Route:
        async def respond(request: Request) -> Response:
            return json_response(body)

        return Route(path, respond)

    async def refuse(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else 500
        reason = error.detail if isinstance(error, HTTPException) else "the server has a fault"
        return json_response(
            ApiError(f"{request.method} {request.url.path}: {reason}", status=status).body(), status
        )

    completions = Completions(model, service.name, service.parallel, service.queue)
    routes = [
        constant("/health", {"status": "ok"}),
        constant("/v1/models", {"object": "list", "data": [card]}),
        constant("/v1/models/{name:path}", card),
        *(Route(path, completions, methods=["POST"]) for path in ROUTES),
    ]
    routed = Starlette(routes=routes, exception_handlers={HTTPException: refuse, Exception: refuse})
    app: ASGIApp = Guards(routed, checks_host, service.api_key)
    if service.origins:  # outermost, since a browser's preflight has no key
        app = CORSMiddleware(app, service.origins, ["GET", "POST"], ["*"])
    return app
