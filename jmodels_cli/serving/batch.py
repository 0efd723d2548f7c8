"""Answers a file of requests in OpenAI's batch format."""

import codecs
import fcntl
import hashlib
import json
import re
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.serving.job import Job, Json
from jmodels_cli.serving.requests import MAX_BODY_BYTES, ApiError, Fields, as_api_errors, parse_json
from jmodels_cli.serving.routes import ROUTES, prepare

_ROW_START = b'{"id": "batch_req_'
_ROW_ID = re.compile(rb'\{"id": "(batch_req_\d+_[0-9a-f]{16})"')


@dataclass(frozen=True)
class Line:
    number: int
    content: bytes
    problem: str | None = None  # that can be seen only from the whole file

    @property
    def id(self) -> str:
        """Of its row. It ties the row to this line, so that an edited input is noticed."""
        return f"batch_req_{self.number}_{hashlib.sha256(self.content).hexdigest()[:16]}"


def read_lines(path: Path) -> Iterator[Line]:
    """Blank lines are skipped, and still counted."""
    first_uses: dict[bytes, int] = {}
    with path.open("rb") as file:
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise JModelsError(f"{path} is not UTF-8 text; save it as UTF-8")
        for number in count(1):
            if not (raw := file.readline(MAX_BODY_BYTES + 1)):
                return
            if len(raw) > MAX_BODY_BYTES:
                while raw and not raw.endswith(b"\n"):
                    raw = file.readline(MAX_BODY_BYTES)
                yield Line(number, b"", f"it is over the limit of {MAX_BODY_BYTES} bytes")
            elif content := raw.removeprefix(codecs.BOM_UTF8).strip():
                first = number
                with suppress(ApiError, KeyError, TypeError):
                    name = ascii(parse_json(content)["custom_id"]).encode()
                    first = first_uses.setdefault(hashlib.sha256(name).digest(), number)
                yield Line(
                    number,
                    content,
                    None if first == number else f"line {first} has the same custom_id",
                )


class Output:
    """Rows are added whole, so a kill can cut off only the last."""

    def __init__(self, path: Path, source: Path) -> None:
        self.done: set[str] = set()
        self.failed = 0
        expected = {line.id for line in read_lines(source)}
        self.total, self._file = len(expected), path.open("a+b")
        try:
            self._resume(path, source, expected)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def add(self, row: Json) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self.failed += row["error"] is not None

    def _resume(self, path: Path, source: Path, expected: set[str]) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JModelsError(f"another process is writing {path}") from None
        end = self._file.seek(0)
        for row in self._file:
            if not row.endswith(b"\n") and _ROW_START.startswith(row[: len(_ROW_START)]):
                self._file.truncate(end)
                break
            if not (match := _ROW_ID.match(row)) or match[1].decode() not in expected:
                raise JModelsError(
                    f"{path} holds other things than answers to {source}; choose another --output"
                )
            self.done.add(match[1].decode())
            self.failed += not row.endswith(b'"error": null}\n')
            end += len(row)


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
