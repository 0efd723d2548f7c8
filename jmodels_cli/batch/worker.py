"""Turns lines into rows, on a model of its own."""

import hashlib
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from typing import Any

from jmodels_cli.batch.files import Line
from jmodels_cli.loaded_model import LoadedModel
from jmodels_cli.protocol.errors import ApiError, as_api_errors
from jmodels_cli.protocol.fields import Fields, parse_json
from jmodels_cli.protocol.job import Job, Json
from jmodels_cli.protocol.routes import ROUTES, prepare


class Worker:
    def __init__(self, model: str, name: str, options: dict[str, Any]) -> None:
        self._model, self._name = LoadedModel.load(model, **options), name
        self._running: set[Job] = set()

    def answer(self, line: Line) -> Json:
        """Threads may call it at once."""
        row: Json = {"id": line.id, "custom_id": None, "response": None, "error": None}
        try:
            if not line.content:
                raise ApiError(str(line.problem))
            fields = Fields(parse_json(line.content))
            if not isinstance(custom_id := fields.take("custom_id"), str):
                raise fields.error("custom_id", "must be a string")
            row["custom_id"] = custom_id
            if line.problem:
                raise ApiError(line.problem, code="duplicate_custom_id")
            body = self._respond(fields, custom_id)
            row["response"] = {"status_code": 200, "request_id": body["id"], "body": body}
        except ApiError as error:
            kind = error.code or error.body()["error"]["type"]
            message = f"line {line.number}: {error}"
            row["error"] = {
                "code": kind,
                "message": message,
                "param": error.param,
                "line": line.number,
            }
        return row

    def answer_all(self, lines: Iterator[Line], parallel: int) -> Generator[Json, None, None]:
        """In the order that they finish. It reads only as far ahead as it works."""
        pending: set[Future[Json]] = set()
        with closing(self._model), ThreadPoolExecutor(parallel) as threads:
            try:
                while True:
                    pending |= {
                        threads.submit(self.answer, line)
                        for line in islice(lines, parallel - len(pending))
                    }
                    if not pending:
                        return
                    finished, pending = wait(pending, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in finished)
            finally:
                while not all(future.done() for future in pending):
                    for job in self._running.copy():
                        job.abort()
                    wait(pending, timeout=0.05)

    def _respond(self, fields: Fields, custom_id: str) -> Json:
        fields.choice("method", "POST")
        route = fields.choice("url", *ROUTES)
        # So that a row is the same after a kill, and on any number of workers.
        seed = int.from_bytes(hashlib.sha256(ascii(custom_id).encode()).digest()[:7], "little")
        job = prepare(self._model, self._name, route, fields.take("body"), seed)
        fields.finish()
        if job.is_streamed:
            raise ApiError("stream is not supported in a batch", "stream")
        self._running.add(job)
        try:
            with as_api_errors(500):
                return job.whole()
        finally:
            self._running.discard(job)
