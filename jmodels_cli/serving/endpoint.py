"""The routes that take a body: from its arrival, through the queue, to the end of its answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jmodels_cli.architectures.layers.network import require_task
from jmodels_cli.serving import cards
from jmodels_cli.serving.access import error_response
from jmodels_cli.serving.catalog import Catalog
from jmodels_cli.serving.job import Job, Service
from jmodels_cli.serving.listings import Listing
from jmodels_cli.serving.metrics import Metrics, Wait
from jmodels_cli.serving.outbox import Outbox, encoded
from jmodels_cli.serving.protocol import (
    MAX_BODY_BYTES,
    MAX_PICTURES_BODY_BYTES,
    ApiError,
    Cancellation,
    Fields,
    as_api_errors,
    encode_json,
    parse_json,
)
from jmodels_cli.serving.routes import ROUTES, parse_body, prepare

BODY_SECONDS = 60  # A client has this long to send its body.
# A larger buffer in the system would hide for many minutes that a client has stopped reading.
SEND_BUFFER_BYTES = 128 << 10
# Bodies that are still arriving take no place in the queue, so they have a limit of their own.
MAX_ARRIVING_BYTES = 1 << 30
# Proxies and clients give up on a stream that is silent, some after only a minute.
KEEP_ALIVE_SECONDS = 5
# Agents count only events, so a stream that has had none for this long gets one that adds nothing.
PROGRESS_SECONDS = 60

SHOW_ROUTE = "/api/show"
FAULT = "the server has a fault"

T = TypeVar("T")


@dataclass(frozen=True)
class EndpointOptions:
    parallel: int
    queue: int
    parse_special: bool = False
    truncate: bool = False


@dataclass(frozen=True)
class Exchange:
    """One request, from when its body has arrived."""

    request: Request
    send: Send
    cancellation: Cancellation
    arrival: float


class Endpoint:
    """The ASGI app of the routes that take a body. Each running request has a thread, and the
    model's scheduler batches them.

    A request counts against the queue from when its body has arrived until its answer has been
    computed. So a client that is slow to send or to read keeps nobody else out.
    """

    def __init__(self, catalog: Catalog, options: EndpointOptions) -> None:
        self.catalog = catalog
        self.metrics = Metrics(catalog)
        self.options = options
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
        request = Request(scope, receive)
        cancellation = Cancellation()
        async with _reporting_errors(request, send):
            try:
                body = await asyncio.wait_for(self._read_body(request), BODY_SECONDS)
            except asyncio.TimeoutError:
                raise ApiError(f"the body took over {BODY_SECONDS} seconds", status=408) from None
            if len(self._accepted) >= self._capacity:
                message = "the queue is full; try again soon"
                raise ApiError(message, status=429, code="rate_limit_exceeded")
            self._accepted.add(cancellation)
            exchange = Exchange(request, send, cancellation, time.monotonic())
            respond = self._show if scope["path"] == SHOW_ROUTE else self._answer
            answer = asyncio.create_task(respond(exchange, body))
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
        body = bytearray()
        declared = int(request.headers.get("content-length", 0))
        has_pictures = (
            ROUTES.get(request.scope["path"], Job).TAKES_PICTURES and self.catalog.may_see
        )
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

    async def _show(self, exchange: Exchange, body: bytes) -> None:
        async with _reporting_errors(exchange.request, exchange.send):
            fields = Fields(await asyncio.to_thread(parse_json, body))
            listing = await self._find(exchange, fields.take("model") or fields.take("name"), None)
            shown = await self._on_loader(cards.shown, self.catalog, listing)
            await _send_json(exchange.send, encode_json(shown))

    async def _answer(self, exchange: Exchange, body: bytes) -> None:
        scope = exchange.request.scope
        route = scope["path"]
        catalog = self.catalog
        # An error that left this task would keep the request in memory, in a reference cycle.
        async with _reporting_errors(exchange.request, exchange.send), AsyncExitStack() as held:
            parsed = await asyncio.to_thread(parse_body, catalog.longest_context, route, body)
            task = ROUTES[route].TASK
            listing = await self._find(exchange, Fields(parsed).take("model"), task)
            keep_alive, answer = ROUTES[route].stay(Fields(parsed))
            wait = self.metrics.waiting(listing.name)
            held.callback(wait.end)
            if answer and keep_alive == 0:
                await self._on_loader(catalog.dismiss, listing)
            else:
                entry = await self._on_loader(catalog.entry, listing)
                with as_api_errors(400):
                    require_task(entry.facts.tasks, None if answer else task)
                turn = held.enter_context(catalog.turn(listing, entry, keep_alive))
                model = await self._on_loader(catalog.model, turn, exchange.cancellation)
            if answer:
                await _send_json(exchange.send, encode_json({"model": listing.name} | answer))
                return
            service = Service(
                model,
                listing.name,
                self.options.parse_special,
                self.options.truncate,
                listing.preset,
                exchange.arrival,
            )
            job = await asyncio.to_thread(prepare, service, route, parsed, exchange.cancellation)
            scope["job"] = job
            del parsed  # A long answer should not keep the request's pictures.
            await self._respond(exchange, job, wait)

    async def _find(self, exchange: Exchange, name: object, task: str | None) -> Listing:
        listing = await self._on_loader(self.catalog.find, name or None, task)
        exchange.request.scope["model"] = listing.name
        return listing

    async def _on_loader(self, function: Callable[..., T], *arguments: Any) -> T:
        loop = asyncio.get_running_loop()
        with as_api_errors(500):
            return await loop.run_in_executor(self._loaders, function, *arguments)

    async def _respond(self, exchange: Exchange, job: Job, wait: Wait) -> None:
        send = exchange.send
        if not job.computes:  # It need not wait for a thread that a generation holds.
            await _send_json(send, await asyncio.to_thread(encode_json, job.response()))
        elif job.is_streamed:
            await _send_events(exchange.request, send, job, self._compute(exchange, job, wait))
        else:
            [response] = [data async for data in self._compute(exchange, job, wait)]
            await _send_json(send, response)

    async def _compute(self, exchange: Exchange, job: Job, wait: Wait) -> AsyncIterator[bytes]:
        """Generates and encodes the answer on one of the threads, which never waits for a reader.
        A stream shows that it is alive even while it waits for a thread."""
        outbox = Outbox(job, KEEP_ALIVE_SECONDS, PROGRESS_SECONDS)
        model = exchange.request.scope["model"]
        cancellation = exchange.cancellation

        def work() -> None:
            wait.end()
            with job.reporting(500), self.metrics.running(model, job):
                if job.is_streamed:
                    for event in job.events():
                        outbox.put_event(event)
                else:
                    outbox.put(encode_json(job.response()))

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
