"""The two files of a batch job: the requests, and the output, which records what is done.

A row's id holds a hash of the line that it answers, and its `system_fingerprint` says what gave the
answer. So a job needs no other file to go on from where it stopped.
"""

import datetime
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.guide import CALL_RESERVE
from jmodels_cli.serving.embeddings_api import relevance
from jmodels_cli.serving.protocol import (
    MAX_BODY_BYTES,
    MAX_PICTURES_BODY_BYTES,
    ApiError,
    Json,
    encode_json,
    parse_json,
)
from jmodels_cli.system import text
from jmodels_cli.system.files import REPLACES_OPEN_FILES, lock, replacing

_ROW_START = b'{"id": "batch_req_'
_ERROR_FREE_END = b'"error": null}'
# This cannot match within a string, where the quotes would be escaped.
_PICTURE = re.compile(rb'"(?:image_)?url"\s*:\s*"data:', re.IGNORECASE)


class Fingerprint(NamedTuple):
    """All that an answer depends on, beside its request."""

    sha256: str  # This is the start of the hash of the model's file.
    numerics: str
    date: str
    version: int = 1  # Of the numerics.
    ctx_size: int | None = None  # A stored fingerprint may lack these two.
    projector: str | None = None  # The start of its hash, if the job needs one.

    @staticmethod
    def parse(stored: str) -> "Fingerprint":
        sha256, numerics, date = stored.split(":")
        if found := re.fullmatch(r"(.+)\+v(\d+)\+ctx-(\d+)(?:\+mmproj-(\w+))?", numerics):
            return Fingerprint(sha256, found[1], date, int(found[2]), int(found[3]), found[4])
        return Fingerprint(sha256, numerics, date)

    def __str__(self) -> str:
        limits = f"+v{self.version}+ctx-{self.ctx_size}" if self.ctx_size else ""
        projector = f"+mmproj-{self.projector}" if self.projector else ""
        return f"{self.sha256}:{self.numerics}{limits}{projector}:{self.date}"


@dataclass(frozen=True)
class Line:
    number: int
    content: bytes
    duplicate_of: int | None = None  # This is the line that has the same custom_id.

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:16]

    @property
    def custom_id(self) -> str | None:
        value = self.parsed()
        custom_id = value.get("custom_id") if isinstance(value, dict) else None
        return custom_id if isinstance(custom_id, str) else None

    def parsed(self) -> Any:
        """Returns the line's JSON value, or else the ApiError that says why it has none."""
        limit = MAX_PICTURES_BODY_BYTES if b";base64," in self.content else MAX_BODY_BYTES
        if len(self.content) > limit:
            return ApiError(f"it is over the limit of {limit} bytes")
        try:
            return parse_json(self.content)
        except ApiError as error:
            return error

    def row(self, outcome: Json | ApiError) -> bytes:
        """Encodes this line's row of the output, from a response's body or an error."""
        row: Json = {"id": f"batch_req_{self.number}_{self.digest}", "custom_id": self.custom_id}
        if isinstance(outcome, ApiError):
            message = f"line {self.number}: {outcome}"
            error = {"code": outcome.code or outcome.type, "message": message}
            error_place = {"param": outcome.param, "line": self.number}
            return encode_json(row | {"response": None, "error": error | error_place})
        response = {"status_code": 200, "request_id": outcome["id"], "body": outcome}
        return encode_json(row | {"response": response, "error": None})


def is_error(row: bytes) -> bool:
    return not row.endswith(_ERROR_FREE_END)


class Input:
    """The file of requests. It is read again as the job goes, and only hashes are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():  # It is read more than once, so a pipe will not do.
            raise JModelsError(f"{path} is not a file")
        self._check_format()
        self.digests: dict[int, str] = {}
        self.has_pictures = False
        for line in self._lines():
            self.digests[line.number] = line.digest
            self.has_pictures |= _PICTURE.search(line.content) is not None

    def unanswered(self, answered: dict[int, bytes]) -> Iterator[Line]:
        """Yields the lines that need a row, and stops early where the file has changed. `answered`
        has the hash of the custom_id of each line that needs none."""
        first_uses = {key: number for number, key in answered.items()}
        for line in self._lines():
            if self.digests.get(line.number) != line.digest:
                return
            if line.number not in answered:
                if (custom_id := line.custom_id) is not None:
                    first = first_uses.setdefault(_hash(custom_id), line.number)
                    line = replace(line, duplicate_of=None if first == line.number else first)
                yield line

    def has_changed(self) -> bool:
        return self.digests != {line.number: line.digest for line in self._lines()}

    def _lines(self) -> Iterator[Line]:
        """Yields the lines that are not blank, in UTF-8. A byte that is not text stays as it is."""
        with _naming_the_file("read", self.path), self.path.open("rb") as file:
            for number, line in enumerate(text.unchecked_lines(file, str(self.path)), 1):
                # Files that were joined may each have brought a byte order mark.
                content = line.removeprefix("\ufeff").encode(errors="surrogateescape").strip()
                if content:
                    yield Line(number, content)

    def _check_format(self) -> None:
        """Refuses a file in another format, whose every line would otherwise get an error row."""
        lines = self._lines()
        if not (first := next(lines, None)):
            raise JModelsError(f"{self.path} has no requests")
        if first.custom_id is not None:
            return
        last = first
        has_request = False
        for last in lines:
            has_request = has_request or last.custom_id is not None
        # Within a document that spans lines, the last element may look like a request.
        is_document = (
            isinstance(first.parsed(), ApiError)
            and first.content.startswith((b"[", b"{"))
            and (last.content.endswith(b"]") or last.content.startswith((b"]", b"}")))
        )
        if has_request and not is_document:
            return
        if first.content.startswith(b"["):
            cause = "is a JSON array"
        elif is_document:
            cause = "is JSON that is spread over several lines"
        elif first.content.startswith(b"{"):
            cause = "has no line that is valid JSON with a string as its custom_id"
        else:
            cause = "is CSV or some other format that is not JSON"
        raise JModelsError(
            f"{self.path} {cause}; batch reads JSON Lines, with one whole request on each line"
        )


class Output:
    """The file of rows, of which at most one belongs to each line of the input.

    Answers are kept for good. Rows that were cut short and error rows are stale, and their lines
    are run again, since an error's cause may have passed or been mended. Stale rows are removed
    only just before the first write, so a job that is refused or finds nothing new changes nothing.
    """

    def __init__(self, path: Path, source: Input) -> None:
        self.path = path
        self.answered: dict[int, bytes] = {}  # It maps a line's number to its custom_id's hash.
        self.rows = self.new_rows = self.errors = 0
        self.first_error: str | None = None
        self._stale: dict[int, int] = {}  # It maps a row's offset to its size.
        self._outdated: set[int] = set()  # The rerank rows at these offsets have logits as scores.
        self._old_errors: dict[bytes, int] = {}  # It maps a row's hash to its offset.
        self._models: dict[Fingerprint | None, str] = {}
        self._most_tokens: Counter[Fingerprint | None] = Counter()  # Of any one answer.
        self._names: set[str] = set()
        self._first_answer_time: float | None = None
        self._size = 0
        with _naming_the_file("write", path):
            _check_is_plain_file(path)
            self._file = self._open()
            try:
                self._read(source)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with suppress(OSError):  # Only what `add` has already failed to write can fail here.
            self._file.close()

    def choose_date(self, wanted: str | None) -> str:
        """Returns the date that chat templates see, which stays the same for the whole job."""
        for fingerprint in filter(None, self._models):
            if wanted not in (None, fingerprint.date):
                raise JModelsError(
                    f"{self.path} holds answers for the date {fingerprint.date}, and --date is "
                    f"{wanted}; leave --date out, or choose another --output"
                )
            return fingerprint.date
        first_time = self._first_answer_time or datetime.datetime.now().timestamp()
        return wanted or datetime.date.fromtimestamp(first_time).isoformat()

    def check_model(self, name: str, fingerprint: Fingerprint) -> None:
        """Refuses to put this model's answers beside another's."""
        others = [
            _described(old_name, old)
            for old, old_name in self._models.items()
            if old and not self._would_answer_alike(old, fingerprint)
        ]
        # Stored rows may have no fingerprint. Until one has, the model's name must do.
        if not any(self._models):
            others = sorted(self._names - {name})
        if others:
            raise JModelsError(
                f"{self.path} holds answers from {others[0]}, and this job uses "
                f"{_described(name, fingerprint)}; choose another --output"
            )

    def add(self, row: bytes) -> None:
        offset = self._old_errors.get(_hash(row)) if is_error(row) else None
        if offset in self._stale:
            del self._stale[offset]  # The line failed as it did before, so its row still holds.
        else:
            with _naming_the_file("write", self.path):
                self._rewrite(self._outdated)
                self._file.write(row + b"\n")
                self._file.flush()
            self._size += len(row) + 1
        self.rows += 1
        self.new_rows += offset is None
        if is_error(row):
            self.errors += 1
            self.first_error = self.first_error or json.loads(row)["error"]["message"]

    def finish(self) -> None:
        """Makes sure that the file holds the rows that were counted, and no others."""
        with _naming_the_file("write", self.path):
            self._rewrite(set())
            os.fsync(self._file.fileno())
            self._check_unchanged()

    def _would_answer_alike(self, old: Fingerprint, new: Fingerprint) -> bool:
        """A job may go on in another context, to mend its errors, if no answer came near the end of
        either. Thinking is closed early only within the last CALL_RESERVE tokens."""
        if old.projector and new.projector and old.projector != new.projector:
            return False
        if old._replace(ctx_size=new.ctx_size, projector=new.projector) != new:
            return False
        if old.ctx_size is None or old.ctx_size == new.ctx_size:
            return True
        return self._most_tokens[old] + CALL_RESERVE < min(old.ctx_size, new.ctx_size or 0)

    def _open(self) -> BinaryIO:
        file = self.path.open("a+b")
        # The lock's last holder may have put a new file in the place of the one that we opened.
        if lock(file, wait=False) and os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
            return file
        file.close()
        raise JModelsError(f"another process is writing {self.path}")

    def _check_unchanged(self) -> None:
        ours = os.fstat(self._file.fileno())
        is_in_place = self.path.exists() and os.path.samestat(ours, self.path.stat())
        if not is_in_place or ours.st_size != self._size:
            raise JModelsError(
                f"another program changed {self.path} during the job; run the same command again"
            )

    def _read(self, source: Input) -> None:
        # Rows are matched by their lines' content, since a mended line may move those after it.
        numbers = {digest: number for number, digest in reversed(source.digests.items())}
        self._file.seek(0)
        for position, raw in enumerate(self._file, 1):
            try:
                row = _parse_row(raw)
                if row and row["error"]:
                    self._old_errors[_hash(raw.rstrip())] = self._size
                is_kept = row and not row["error"] and self._keep_answer(row, numbers, source.path)
            except (LookupError, RecursionError, TypeError, ValueError):
                raise JModelsError(
                    f"line {position} of {self.path} is not a row that batch wrote; "
                    "choose another --output"
                ) from None
            if not is_kept:
                self._stale[self._size] = len(raw)
            self._size += len(raw)
        self.rows = len(self.answered)

    def _keep_answer(self, row: Json, numbers: dict[str, int], source: Path) -> bool:
        """Notes an answer's line and model. Returns False if the line has an answer already."""
        if (number := numbers.get(row["id"][-16:])) is None:
            raise JModelsError(
                f"{self.path} holds an answer for {row['custom_id']!r}, whose line in {source} has "
                "changed or gone; restore the line, delete the row, or choose another --output"
            )
        body = row["response"]["body"]
        name = str(body["model"])
        stored = body.get("system_fingerprint")
        fingerprint = Fingerprint.parse(str(stored)) if stored else None
        self._models.setdefault(fingerprint, name)
        tokens = int(body["usage"]["total_tokens"])
        self._most_tokens[fingerprint] = max(self._most_tokens[fingerprint], tokens)
        self._names.add(name)
        logits = [r["relevance_score"] + 0.0 for r in body.get("results", ()) if "logit" not in r]
        if logits:
            self._outdated.add(self._size)
        created = body["created_at" if "created_at" in body else "created"]
        self._first_answer_time = self._first_answer_time or float(created)
        is_first = number not in self.answered
        self.answered[number] = _hash(row["custom_id"])
        return is_first

    def _rewrite(self, outdated: set[int]) -> None:
        """Removes the stale rows, and puts the `outdated` ones on the scale of new rows. It leaves
        either the old file or the new one, whenever the process is killed."""
        if not (self._stale or outdated):
            return
        self._check_unchanged()
        size = self._size - sum(self._stale.values())
        # Rows at the end are cut off, so that a full disk is no obstacle.
        if not outdated and min(self._stale) == size:
            self._file.truncate(size)
        else:
            with replacing(self.path) as temporary, temporary.open("wb") as copy:
                offset = self._file.seek(0)
                for raw in self._file:
                    if offset not in self._stale:
                        copy.write(_with_relevance(raw) if offset in outdated else raw)
                    offset += len(raw)
                size = copy.tell()
                if not REPLACES_OPEN_FILES:
                    self._file.close()
            self._file.close()
            self._file = self._open()
        self._stale = {}
        self._size = size
        self._outdated = set()
        self._check_unchanged()


def _with_relevance(raw: bytes) -> bytes:
    row = json.loads(raw)
    for result in row["response"]["body"]["results"]:
        result |= relevance(result["relevance_score"])
    return encode_json(row) + b"\n"


def _parse_row(raw: bytes) -> Json | None:
    """Returns None for a row that was cut short, and raises ValueError for what never was a row."""
    try:
        row: Json = json.loads(raw)
    except ValueError:
        # The next row may follow a cut on the same line, and a power cut may leave zeros.
        if _ROW_START.startswith(raw.strip(b"\0\r\n").partition(_ROW_START)[0]):
            return None
        raise
    if not re.fullmatch(r"batch_req_\d+_[0-9a-f]{16}", row["id"]):
        raise ValueError
    return row if raw.endswith(b"\n") else None


def _check_is_plain_file(path: Path) -> None:
    if path.exists():
        # /dev/stdout looks like a file when it is redirected to one.
        is_stream = any(os.path.samestat(path.stat(), os.fstat(number)) for number in (1, 2))
        if is_stream or not path.is_file():
            raise JModelsError(
                f"{path} is not a regular file, and batch must be able to read its output back; "
                "choose another --output"
            )


def _described(name: str, fingerprint: Fingerprint) -> str:
    return f"{name} ({fingerprint})"


def _hash(value: str | bytes) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:16]


@contextmanager
def _naming_the_file(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JModelsError(f"cannot {action} {path}: {error.strerror or error}") from None
