"""Takes an answer's bytes from its thread to the event loop, and fills a stream's silences."""

import asyncio
import threading
import time

from jmodels_cli.serving.job import Job
from jmodels_cli.serving.protocol import Json


class Outbox:
    def __init__(self, job: Job, keep_alive_seconds: float, progress_seconds: float) -> None:
        self._job = job
        self._keep_alive_seconds = job.progress_seconds or keep_alive_seconds
        self._progress_seconds = 0 if job.progress_seconds else progress_seconds
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Queue[bytes | None]()
        self._lock = threading.Lock()  # Events are numbered and queued in one step.
        self._last_event = time.monotonic()
        self._has_ended = False

    def put(self, data: bytes | None) -> None:
        """Any thread may call it. None ends the answer."""
        self._has_ended = data is None
        self._loop.call_soon_threadsafe(self._ready.put_nowait, data)

    def put_event(self, event: Json) -> None:
        with self._lock:
            self._put_events(self._job.outgoing(event))

    async def get(self) -> bytes | None:
        timer = self._loop.call_later(self._keep_alive_seconds, self._break_silence)
        try:
            return await self._ready.get()
        finally:
            timer.cancel()

    def _break_silence(self) -> None:
        if not self._job.is_streamed or self._has_ended:
            return
        self.put(self._job.PROTOCOL.keep_alive)
        is_due = time.monotonic() - self._last_event >= self._progress_seconds
        if is_due and self._lock.acquire(blocking=False):  # If it is held, an event is on its way.
            try:
                self._put_events(self._job.progress())
            finally:
                self._lock.release()

    def _put_events(self, events: list[Json]) -> None:
        if events:
            self._last_event = time.monotonic()
            self.put(encoded(self._job, events))


def encoded(job: Job, events: list[Json]) -> bytes:
    return b"".join(map(job.PROTOCOL.encode_event, events))
