"""The input's lines, and the output, which is also the record of what is done."""

import codecs
import fcntl
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from jmodels_cli.errors import JModelsError
from jmodels_cli.protocol.errors import ApiError
from jmodels_cli.protocol.fields import MAX_BODY_BYTES, parse_json
from jmodels_cli.protocol.job import Json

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
