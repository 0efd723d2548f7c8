"""What every API shares: errors and streams, the fields of a request, cancellation, and JSON.

Requests and responses are plain data, and nothing here knows of HTTP or of files.
"""

import io
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar

from jmodels_cli.chat.tools import ToolChoiceError
from jmodels_cli.errors import (
    JModelsError,
    OutOfMemoryError,
    check_flag,
    check_integer,
    check_number,
    check_text,
)
from jmodels_cli.generation.loop import Generation
from jmodels_cli.system import text
from jmodels_cli.tokenizer import ContextError

MAX_BODY_BYTES = 16 << 20
MAX_PICTURES_BODY_BYTES = 128 << 20  # Clients send all of a conversation's photos with each turn.

Json = dict[str, Any]
T = TypeVar("T")


class ApiError(JModelsError):
    """An error for a client, with its HTTP status and the field that caused it."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @property
    def type(self) -> str:
        return "server_error" if self.status >= 500 else "invalid_request_error"

    def body(self) -> Json:
        details = {"message": str(self), "type": self.type, "param": self.param, "code": self.code}
        return {"error": details}


class Protocol:
    """How an API frames its errors and its streams. This is the way of OpenAI's chats."""

    stream_type = b"text/event-stream"
    keep_alive = b": keep-alive\n\n"  # Clients skip it, and proxies see that the stream is alive.
    stream_end = b"data: [DONE]\n\n"  # It does not follow a failure.
    header: str | None = None  # Its clients send this one, even to routes that APIs share.
    prefix: str | None = None  # Every path under this one is its own.

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def encode_event(self, event: Json) -> bytes:
        return b"data: %s\n\n" % encode_json(event)


class NamedEvents(Protocol):
    """Each event names its type, and the last one shows the end."""

    stream_end = b""

    def encode_event(self, event: Json) -> bytes:
        return b"event: %s\n%s" % (event["type"].encode(), super().encode_event(event))


@contextmanager
def as_api_errors(status: int) -> Iterator[None]:
    """Turns failures into ApiErrors. Those of no known kind get `status`."""
    try:
        yield
    except ApiError:
        raise
    except ToolChoiceError as error:
        raise ApiError(str(error), "tool_choice") from None
    except ContextError as error:
        raise ApiError(str(error), code="context_length_exceeded") from None
    except (MemoryError, OutOfMemoryError) as error:
        raise ApiError(str(error) or "out of memory", status=503) from None
    except RecursionError:
        raise ApiError("the request is nested too deeply") from None
    except JModelsError as error:
        raise ApiError(str(error), status=status) from None


class Cancellation:
    """Lets any thread stop the work on a request, whether it is being checked or answered."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._generation: Generation | None = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if generation := self._generation:
            generation.abort()

    def is_set(self) -> bool:
        return self._is_cancelled

    def check(self) -> None:
        # A client that has hung up gets no message, so only a stop needs to be explained.
        if self._is_cancelled:
            raise ApiError("the server stopped before the answer was finished", status=503)

    def watch(self, generation: Generation) -> None:
        """Makes `cancel` abort this generation, which is about to run."""
        self._generation = generation
        self.check()


def parse_json(data: bytes) -> Any:
    try:
        return text.parse_json(text.decode(data, "it"))
    except (JModelsError, ValueError, RecursionError) as error:
        raise ApiError(f"the request is not valid JSON: {error}") from None


def timestamp(seconds: float | None = None) -> str:
    """Writes a time since the epoch, or else the present, as RFC 3339 has it."""
    since = timedelta(seconds=time.time() if seconds is None else seconds)
    return (datetime(1970, 1, 1, tzinfo=timezone.utc) + since).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def encode_json(value: object) -> bytes:
    """Returns ASCII, since an error may quote half of a surrogate pair.

    A function within `value` stands for its result. It is called when its turn comes, so a large
    response is never held whole as Python objects, which take ten times the room of their text.
    """
    with io.TextIOWrapper(encoded := io.BytesIO(), "ascii") as stream:
        # Unlike json.dumps, this lets other threads run meanwhile.
        json.dump(value, stream, default=lambda deferred: deferred())
        stream.flush()
        return encoded.getvalue()


class Fields:
    """Reads a JSON object field by field, and names the field in errors. Null counts as absent."""

    def __init__(self, body: object, prefix: str = "") -> None:
        if not isinstance(body, dict):
            name = prefix.removesuffix(".")
            raise ApiError(f"{name or 'the request'} must be a JSON object", name or None)
        self._unread = {key: value for key, value in body.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, default: object = None) -> Any:
        return self._unread.pop(name, default)

    def within(self, name: str) -> "Fields":
        return self.of(self.take(name, {}), name)

    def each(self, name: str) -> Sequence["Fields"]:
        return self.of_each(self.take(name, []), name)

    def of(self, value: object, name: str) -> "Fields":
        """Reads an object that was taken from the field `name`."""
        return Fields(value, f"{self._prefix}{name}.")

    def of_each(self, values: object, name: str) -> Sequence["Fields"]:
        if not isinstance(values, list):
            raise self.error(name, "must be a list")
        return [self.of(value, f"{name}[{index}]") for index, value in enumerate(values)]

    def names(self) -> Sequence[str]:
        return tuple(self._unread)

    def text(self, name: str, default: str | None = None) -> str:
        """Takes a string, which is required unless there is a default."""
        if default is not None and name not in self._unread:
            return default
        return self._checked(name, check_text)

    def mapping(self, name: str, default: Json | None = None) -> Json:
        if not isinstance(value := self.take(name, default), dict):
            raise self.error(name, "must be a JSON object")
        return value

    def array(self, name: str) -> list[Any]:
        if not isinstance(value := self.take(name, []), list):
            raise self.error(name, "must be a list")
        return value

    def flag(self, name: str, default: T) -> bool | T:
        return self._checked(name, check_flag) if name in self._unread else default

    def integer(self, name: str, default: T, least: int, most: int = 1 << 31) -> int | T:
        if isinstance(value := self._unread.get(name), float) and value.is_integer():
            # JSON has one kind of number, and data frames write 5.0.
            self._unread[name] = int(value)
        return self._checked(name, check_integer, least, most) if name in self._unread else default

    def number(self, name: str, default: float, least: float, most: float) -> float:
        return self._checked(name, check_number, least, most) if name in self._unread else default

    def choice(self, name: str, *choices: object) -> Any:
        """Takes a field that must be one of `choices`, of which the first is the default."""
        if (value := self.take(name, choices[0])) not in choices:
            offered = " or ".join(json.dumps(choice) for choice in choices if choice is not None)
            raise self.error(name, f"can only be {offered} here")
        return value

    def error(self, name: str, problem: str) -> ApiError:
        return ApiError(f"{self._prefix}{name} {problem}", self._prefix + name)

    def refuse_unless(self, name: str, *values: object) -> None:
        """Takes a field that is not supported, if its value is one that changes nothing."""
        if self.take(name, values[0]) not in values:
            raise self.error(name, f"is not supported, and can only be {json.dumps(values[0])}")

    def finish(self) -> None:
        """Refuses any field that was not read, so that none is ignored in silence."""
        if unread := self.names():
            raise self.error(unread[0][:100], "is not supported")

    def _checked(self, name: str, check: Callable[..., T], *bounds: float) -> T:
        try:
            return check(self._prefix + name, self.take(name), *bounds)
        except JModelsError as error:
            raise ApiError(str(error), self._prefix + name) from None
