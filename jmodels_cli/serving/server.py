"""The HTTP server, on Starlette and uvicorn. Every wait for a client has a deadline."""

import asyncio
import signal
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from jmodels_cli.architectures.layers.network import require_task
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import log_line
from jmodels_cli.serving.access import AccessLog, Guards, error_response, host_name, is_loopback
from jmodels_cli.serving.catalog import Catalog, Entry
from jmodels_cli.serving.job import Job
from jmodels_cli.serving.outbox import Outbox, encoded
from jmodels_cli.serving.protocol import (
    MAX_BODY_BYTES,
    MAX_PICTURES_BODY_BYTES,
    ApiError,
    Cancellation,
    Fields,
    Json,
    as_api_errors,
    encode_json,
)
from jmodels_cli.serving.routes import ROUTES, parse_body, prepare
from jmodels_cli.system.resources import allow_open_files

# A client has this long to send its headers, to send its body, and to make room for more response.
HEADER_SECONDS, BODY_SECONDS, SEND_SECONDS = 20, 60, 60
# Running requests have this long to finish after a signal. Kubernetes kills a process after 30.
STOP_SECONDS = 20
# A larger buffer in the system would hide for many minutes that a client has stopped reading.
SEND_BUFFER_BYTES = 128 << 10
# Bodies that are still arriving take no place in the queue, so they have a limit of their own.
MAX_ARRIVING_BYTES = 1 << 30
# Proxies and clients give up on a stream that is silent, some after only a minute.
KEEP_ALIVE_SECONDS = 5
# Agents count only events, so a stream that has had none for this long gets one that adds nothing.
PROGRESS_SECONDS = 60
# There may be this many connections beyond those of the running and the waiting requests.
SPARE_CONNECTIONS = 4096
# Connections leave this many open files to models, caches and the sandbox, or half of a low limit.
RESERVED_FILES = 256
# At the limit, a connection that has been idle for this long gives way to a new one.
IDLE_SECONDS = 0.5
BACKLOG = 2048

FAULT = "the server has a fault"


@dataclass(frozen=True)
class ServerOptions:
    parallel: int
    queue: int
    api_key: str | None
    origins: tuple[str, ...]
    hosts: tuple[str, ...]  # A server on loopback accepts these Host headers too.


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        raise JModelsError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


def serve(catalog: Catalog, options: ServerOptions, listener: socket.socket) -> None:
    """Answers requests until SIGTERM or Ctrl-C."""
    with closing(Endpoint(catalog, options)) as endpoint:
        app = _app(endpoint, options, is_loopback(listener.getsockname()[0]))
        wanted = options.parallel + options.queue + SPARE_CONNECTIONS
        files = allow_open_files(wanted + RESERVED_FILES)
        most_connections = min(wanted, max(files - RESERVED_FILES, files // 2))
        server = Server(app, endpoint, listener, most_connections)
        # uvicorn raises the signal again once it is done, and a clean stop is no failure.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        server.run()


def _app(endpoint: "Endpoint", options: ServerOptions, is_on_loopback: bool) -> ASGIApp:
    catalog, created = endpoint.catalog, int(time.time())

    def card(entry: Entry) -> Json:
        """One card has the keys that the clients of OpenAI, Anthropic and vLLM look for."""
        return {
            **{"id": entry.name, "object": "model", "created": created, "owned_by": "jmodels"},
            **{"type": "model", "display_name": entry.name, "lifecycle": "active"},
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
            **dict.fromkeys(
                ["context_length", "max_model_len", "max_input_tokens"], entry.ctx_size
            ),
        }

    async def describe(request: Request) -> Response:
        try:
            body = card(catalog.find(request.path_params["name"]))
        except ApiError as error:
            return error_response(request.scope, error)
        return Response(encode_json(body), media_type="application/json")

    def constant(path: str, body: Json) -> Route:
        async def respond(request: Request) -> Response:
            return Response(encode_json(body), media_type="application/json")

        return Route(path, respond)

    async def refuse(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else 500
        reason = error.detail if isinstance(error, HTTPException) else FAULT
        message = f"{reason}: {request.method} {request.url.path}"
        return error_response(request.scope, ApiError(message, status=status))

    cards = list(map(card, catalog.entries))
    routes = [
        constant("/health", {"status": "ok"}),
        constant("/v1/models", {"object": "list", "data": cards, "has_more": False}),
        Route("/v1/models/{name:path}", describe),
        *(Route(path, endpoint, methods=["POST"]) for path in ROUTES),
    ]
    routed = Starlette(routes=routes, exception_handlers={HTTPException: refuse, Exception: refuse})
    hosts = {host_name(host) for host in options.hosts} - {""}
    origins = [origin.removesuffix("/") for origin in options.origins]  # An address bar adds one.
    app: ASGIApp = Guards(routed, is_on_loopback, hosts, origins, options.api_key)
    if origins:  # CORS comes before the guards, since a browser's preflight has no key.
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"])
    return AccessLog(app)


class Endpoint:
    """The ASGI app of the routes that take a body. Each running request has a thread, and the
    model's scheduler batches them.

    A request counts against the queue from when its body has arrived until its answer has been
    computed. So a client that is slow to send or to read keeps nobody else out.
    """

    def __init__(self, catalog: Catalog, options: ServerOptions) -> None:
        self.catalog = catalog
        self._threads = ThreadPoolExecutor(options.parallel)
        self._capacity = options.parallel + options.queue
        self._loaders = ThreadPoolExecutor(self._capacity)  # These may wait long for memory.
        self._accepted: set[Cancellation] = set()
        self._arriving_bytes = 0

    def cancel_all(self) -> None:
        for cancellation in self._accepted:
            cancellation.cancel()

    def close(self) -> None:
        self._threads.shutdown()
        self._loaders.shutdown()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, cancellation = Request(scope, receive), Cancellation()
        async with _reporting_errors(request, send):
            try:
                body = await asyncio.wait_for(self._read_body(request), BODY_SECONDS)
            except asyncio.TimeoutError:
                raise ApiError(f"the body took over {BODY_SECONDS} seconds", status=408) from None
            if len(self._accepted) >= self._capacity:
                message = "the queue is full; try again soon"
                raise ApiError(message, status=429, code="rate_limit_exceeded")
            self._accepted.add(cancellation)
            answer = asyncio.create_task(self._answer(request, body, cancellation, send))
            # With the body read, all that can still come is the end of the connection.
            hang_up = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    answer.result()
            finally:
                self._accepted.discard(cancellation)
                cancellation.cancel()
                answer.cancel()
                hang_up.cancel()

    async def _read_body(self, request: Request) -> bytes:
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        has_pictures = ROUTES[request.scope["path"]].TAKES_PICTURES and self.catalog.may_see
        limit = MAX_PICTURES_BODY_BYTES if has_pictures else MAX_BODY_BYTES
        try:
            pieces = request.stream()
            while max(declared, len(body)) <= limit:
                if (piece := await anext(pieces, None)) is None:
                    return bytes(body)
                body += piece
                self._arriving_bytes += len(piece)
                if self._arriving_bytes > MAX_ARRIVING_BYTES:
                    raise ApiError("too many large requests are arriving at once", status=503)
            raise ApiError(f"the body is over the limit of {limit} bytes", status=413)
        finally:
            self._arriving_bytes -= len(body)

    async def _answer(
        self, request: Request, body: bytes, cancellation: Cancellation, send: Send
    ) -> None:
        route, catalog, loop = request.scope["path"], self.catalog, asyncio.get_running_loop()
        longest = max(entry.ctx_size for entry in catalog.entries)
        # An error that left this task would keep the request in memory, in a reference cycle.
        async with _reporting_errors(request, send):
            parsed = await asyncio.to_thread(parse_body, longest, route, body)
            entry = catalog.find(Fields(parsed).take("model") or None, ROUTES[route].TASK)
            with as_api_errors(400):
                require_task(entry.tasks, ROUTES[route].TASK)
            with catalog.turn(entry) as turn:
                with as_api_errors(500):
                    service = await loop.run_in_executor(
                        self._loaders, catalog.service, turn, cancellation
                    )
                job = await asyncio.to_thread(prepare, service, route, parsed, cancellation)
                request.scope["job"], parsed = job, None
                await self._respond(request, job, cancellation, send)

    async def _respond(
        self, request: Request, job: Job, cancellation: Cancellation, send: Send
    ) -> None:
        if not job.computes:  # It need not wait for a thread that a generation holds.
            await _send_json(send, await asyncio.to_thread(encode_json, job.response()))
        elif job.is_streamed:
            await _send_events(request, send, job, self._compute(job, cancellation))
        else:
            [response] = [data async for data in self._compute(job, cancellation)]
            await _send_json(send, response)

    async def _compute(self, job: Job, cancellation: Cancellation) -> AsyncIterator[bytes]:
        """Generates and encodes the answer on one of the threads, which never waits for a reader.
        A stream shows that it is alive even while it waits for a thread."""
        outbox = Outbox(job, KEEP_ALIVE_SECONDS, PROGRESS_SECONDS)

        def work() -> None:
            with job.reporting(500):
                if not job.is_streamed:
                    outbox.put(encode_json(job.response()))
                for event in job.events() if job.is_streamed else ():
                    outbox.put_event(event)

        def finish(done: asyncio.Future[None]) -> None:
            self._accepted.discard(cancellation)
            outbox.put(None)
            if not done.cancelled():
                done.exception()  # Without this, asyncio would log an error that no client awaits.

        working = asyncio.get_running_loop().run_in_executor(self._threads, work)
        working.add_done_callback(finish)
        try:
            while (data := await outbox.get()) is not None:
                yield data
            await working
        finally:
            working.cancel()


@asynccontextmanager
async def _reporting_errors(request: Request, send: Send) -> AsyncIterator[None]:
    try:
        with suppress(ClientDisconnect):
            yield
    except ApiError as error:
        await error_response(request.scope, error)(request.scope, request.receive, send)


async def _send_json(send: Send, data: bytes) -> None:
    headers = [(b"content-length", b"%d" % len(data)), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _send_body(send, data)
    await send({"type": "http.response.body"})


async def _send_events(
    request: Request, send: Send, job: Job, events: AsyncIterator[bytes]
) -> None:
    """Sends a stream. One that fails ends with its error, in the place of its usual end."""

    async def end_with(error: ApiError) -> None:
        request.scope["error"] = error
        last = encoded(job, job.outgoing(job.failure(error)))
        await send({"type": "http.response.body", "body": last})

    headers = [(b"content-type", job.PROTOCOL.stream_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        async for event in events:
            await _send_body(send, event)
    except ApiError as error:
        await end_with(error)
    except Exception:
        await end_with(ApiError(FAULT, status=500))
        raise  # uvicorn logs the traceback.
    else:
        await send({"type": "http.response.body", "body": job.PROTOCOL.stream_end})


async def _send_body(send: Send, data: bytes) -> None:
    """Sends in pieces, so that SEND_SECONDS limits a pause in reading, not the whole transfer."""
    for start in range(0, len(data), SEND_BUFFER_BYTES):
        piece = data[start : start + SEND_BUFFER_BYTES]
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        await asyncio.sleep(0)  # This lets the event loop serve others, and see a hang-up.


class Connection(H11Protocol):
    """Adds the deadlines that uvicorn lacks: for a request's headers, and for a stalled reader."""

    _header_timer: asyncio.TimerHandle
    _send_timer: asyncio.TimerHandle | None = None
    idle_since: float  # This is when it opened, was last answered, or last sent part of a body.

    @property
    def waits_for_client(self) -> bool:
        """Says whether it has no whole request to answer, and no answer left to send."""
        if self.transport.get_write_buffer_size():
            return False
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any byte that has to wait then starts the timer.
        self._await_request()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and not self.cycle.response_complete:
            self.idle_since = time.monotonic()

    def on_response_complete(self) -> None:
        self._header_timer.cancel()
        self._await_request()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._send_timer = self.loop.call_later(SEND_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._send_timer:
            self._send_timer.cancel()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, [self._header_timer, self._send_timer]):
            timer.cancel()
        super().connection_lost(exc)

    def _await_request(self) -> None:
        self.idle_since = time.monotonic()
        self._header_timer = self.loop.call_later(HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class Server(uvicorn.Server):
    """Accepts no more connections than it has files for. It stops within a bounded time, and tells
    the clients whose answers it cuts short."""

    def __init__(
        self, app: ASGIApp, endpoint: Endpoint, listener: socket.socket, most_connections: int
    ) -> None:
        config = uvicorn.Config(
            app, http=Connection, ws="none", lifespan="off", log_level="error", server_header=False
        )
        super().__init__(config)
        self._endpoint = endpoint
        self._listener = listener
        self._most_connections = most_connections
        self._logged: set[str] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn gets no socket, since asyncio's server accepts until the files run out.
        await super().startup([])
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        connection = partial(Connection, self.config, self.server_state, {})
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
                await self._make_room()
                await loop.connect_accepted_socket(connection, client)
            except ConnectionError:
                continue  # The client has left already.
            except OSError as error:
                self._log_once(f"cannot accept connections for the moment: {error.strerror}")
                self._close_longest_idle()
                await asyncio.sleep(0.1)

    async def _make_room(self) -> None:
        while len(self.server_state.connections) >= self._most_connections:
            self._log_once(
                f"reached the limit of {self._most_connections} connections; "
                "idle ones are closed to let new ones in"
            )
            # A closed connection leaves the set on the event loop's next turn.
            await asyncio.sleep(0 if self._close_longest_idle() else 0.05)

    def _close_longest_idle(self) -> bool:
        connections = cast(set[Connection], self.server_state.connections)
        idle = (connection for connection in connections if connection.waits_for_client)
        longest = min(idle, key=lambda connection: connection.idle_since, default=None)
        if longest is None or time.monotonic() - longest.idle_since < IDLE_SECONDS:
            return False
        longest.transport.abort()
        return True

    def _log_once(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log_line(text)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        draining = asyncio.create_task(super().shutdown([self._listener]))
        deadline = time.monotonic() + STOP_SECONDS
        # A second Ctrl-C sets force_exit.
        while not (draining.done() or self.force_exit) and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=0.1)
        self._endpoint.cancel_all()
        if handlers := self.server_state.tasks:
            await asyncio.wait(handlers, timeout=2)  # They are sending their errors.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(draining, *handlers)
