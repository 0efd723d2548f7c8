"""The HTTP server, on Starlette and uvicorn. Every wait for a client has a deadline."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from jmodels_cli import __version__
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import log_line
from jmodels_cli.serving import cards, metrics, ollama_api, site
from jmodels_cli.serving.access import AccessLog, Guards, error_response, host_name, is_loopback
from jmodels_cli.serving.catalog import Catalog
from jmodels_cli.serving.endpoint import (
    FAULT,
    SEND_BUFFER_BYTES,
    SHOW_ROUTE,
    Endpoint,
    EndpointOptions,
)
from jmodels_cli.serving.protocol import ApiError, Json, encode_json
from jmodels_cli.serving.routes import ROUTES
from jmodels_cli.system.resources import allow_open_files

HEADER_SECONDS = 20  # A client has this long to send its headers,
SEND_SECONDS = 60  # and this long to make room for more of a response.
# Running requests have this long to finish after a signal. Kubernetes kills a process after 30.
STOP_SECONDS = 20
# There may be this many connections beyond those of the running and the waiting requests.
SPARE_CONNECTIONS = 4096
# Connections leave this many open files to models, caches and the sandbox, or half of a low limit.
RESERVED_FILES = 256
# At the limit, a connection that has been idle for this long gives way to a new one.
IDLE_SECONDS = 0.5
BACKLOG = 2048


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # A server on loopback accepts these Host headers too.


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        raise JModelsError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener


def serve(
    catalog: Catalog, options: EndpointOptions, access: Access, listener: socket.socket
) -> None:
    """Answers requests until SIGTERM or Ctrl-C."""
    with closing(Endpoint(catalog, options)) as endpoint:
        app = _app(endpoint, access, is_loopback(listener.getsockname()[0]))
        wanted = options.parallel + options.queue + SPARE_CONNECTIONS
        files = allow_open_files(wanted + RESERVED_FILES)
        most_connections = min(wanted, max(files - RESERVED_FILES, files // 2))
        server = Server(app, endpoint, listener, most_connections)
        # uvicorn raises the signal again once it is done, and a clean stop is no failure.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        server.run()


def _app(endpoint: Endpoint, access: Access, is_on_loopback: bool) -> ASGIApp:
    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, ApiError):
            status = error.status_code if isinstance(error, HTTPException) else 500
            reason = error.detail if isinstance(error, HTTPException) else FAULT
            error = ApiError(f"{reason}: {request.method} {request.url.path}", status=status)
        return error_response(request.scope, error)

    def report(request: Request) -> Response:
        return Response(endpoint.metrics.text(), media_type=metrics.CONTENT_TYPE)

    async def health(request: Request) -> Response:
        return Response(encode_json({"status": "ok"}), media_type="application/json")

    public = [Route("/health", health), *site.routes()]
    routes = [
        *public,
        *_descriptions(endpoint.catalog),
        Route("/metrics", report),
        *(Route(path, endpoint, methods=["POST"]) for path in (*ROUTES, SHOW_ROUTE)),
        *(_refusal(f"/api/{path}", advice) for path, advice in ollama_api.REFUSED.items()),
    ]
    handlers = dict.fromkeys([ApiError, HTTPException, Exception], refuse)
    routed = Starlette(routes=routes, exception_handlers=handlers)
    hosts = {host_name(host) for host in access.hosts} - {""}
    origins = [origin.removesuffix("/") for origin in access.origins]  # An address bar adds one.
    open_paths = {route.path for route in public}
    app: ASGIApp = Guards(routed, is_on_loopback, hosts, origins, access.api_key, open_paths)
    if origins:  # CORS comes before the guards, since a browser's preflight has no key.
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"])
    return AccessLog(app, endpoint.metrics)


def _descriptions(catalog: Catalog) -> list[Route]:
    """These routes may scan folders, so they run on threads."""
    card = partial(cards.openai_card, catalog, created=int(time.time()))

    def route(path: str, describe: Callable[..., Json]) -> Route:
        async def respond(request: Request) -> Response:
            body = await asyncio.to_thread(lambda: encode_json(describe(**request.path_params)))
            return Response(body, media_type="application/json")

        return Route(path, respond)

    def models() -> Json:
        return {"object": "list", "data": list(map(card, catalog.listings())), "has_more": False}

    return [
        route("/v1/models", models),
        route("/v1/models/{name:path}", lambda name: card(catalog.find(name))),
        route("/api/tags", partial(cards.tags, catalog)),
        route("/api/ps", partial(cards.running, catalog)),
        route("/api/version", lambda: {"version": ollama_api.VERSION, "jmodels": __version__}),
    ]


def _refusal(path: str, advice: str) -> Route:
    async def refuse(request: Request) -> Response:
        raise ApiError(advice, status=403)

    return Route(path, refuse, methods=["HEAD", "POST", "DELETE"])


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
