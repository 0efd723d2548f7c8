"""One request for text, from its body to the last byte of its response."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jmodels_cli.loaded_model import LoadedModel
from jmodels_cli.protocol.errors import ApiError, as_api_errors
from jmodels_cli.protocol.fields import MAX_BODY_BYTES, parse_json
from jmodels_cli.protocol.job import Job, Json
from jmodels_cli.protocol.routes import prepare
from jmodels_cli.server.guards import json_response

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
