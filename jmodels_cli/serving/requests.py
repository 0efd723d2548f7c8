"""Reads the fields of a request, and turns what goes wrong into an error in OpenAI's shape."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from jmodels_cli.chat.templates import ContextError
from jmodels_cli.errors import JModelsError, check_flag, check_integer, check_number
from jmodels_cli.generation.request import Options
from jmodels_cli.generation.schemas import SchemaError


class ApiError(JModelsError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


@contextmanager
def as_api_errors(status: int) -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except SchemaError as error:
        raise ApiError(f"response_format: {error}", "response_format") from None
    except ContextError as error:
        raise ApiError(str(error), code="context_length_exceeded") from None
    except JModelsError as error:
        raise ApiError(str(error), status=status) from None


MAX_BODY_BYTES = 16 << 20
T = TypeVar("T")


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the request is not valid JSON: {error}") from None


class Fields:
    """Null means absent."""

    def __init__(self, body: object, prefix: str = "") -> None:
        if not isinstance(body, dict):
            name = prefix.removesuffix(".")
            raise ApiError(f"{name or 'the request'} must be a JSON object", name or None)
        self._unread = {key: value for key, value in body.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, default: object = None) -> Any:
        return self._unread.pop(name, default)

    def within(self, name: str) -> "Fields":
        return Fields(self.take(name, {}), f"{self._prefix}{name}.")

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
        """The first is the default."""
        if (value := self.take(name, choices[0])) not in choices:
            offered = " or ".join(json.dumps(choice) for choice in choices if choice is not None)
            raise self.error(name, f"can only be {offered} here")
        return value

    def error(self, name: str, problem: str) -> ApiError:
        return ApiError(f"{self._prefix}{name} {problem}", self._prefix + name)

    def finish(self) -> None:
        for name in self._unread:
            raise self.error(name[:100], "is not supported")

    def _checked(self, name: str, check: Callable[..., T], *bounds: float) -> T:
        try:
            return check(self._prefix + name, self.take(name), *bounds)
        except JModelsError as error:
            raise ApiError(str(error), self._prefix + name) from None


MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOP_LOGPROBS = 20

# Hints and bookkeeping. There is one model, and it answers to any name.
WITHOUT_EFFECT = (
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
# Clients often send these, with the value that does nothing.
ONLY_VALUES: dict[str, object] = {
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "presence_penalty": 0,
    "suffix": "",
    "verbosity": "medium",
}


def choice_options(fields: Fields, max_tokens: int, default_seed: int | None) -> list[Options]:
    """The options of each of the `n` choices."""
    for name in WITHOUT_EFFECT:
        fields.take(name)
    for name, value in ONLY_VALUES.items():
        fields.choice(name, value)
    options: Options = {
        "max_tokens": fields.integer("max_tokens", max_tokens, 0),
        "stop": _stops(fields),
        "temp": fields.number("temperature", 1, 0, 2),
        "top_p": fields.number("top_p", 1, 0, 1),
        "top_k": max(0, fields.integer("top_k", 0, -1)),
        "min_p": fields.number("min_p", 0, 0, 1),
        "repeat_penalty": fields.number("repeat_penalty", 1, 0.01, 100),
        "ignore_eos": fields.flag("ignore_eos", False),
    }
    seed = fields.integer("seed", default_seed, -(1 << 63), (1 << 64) - 1)
    count = fields.integer("n", 1, 1, MAX_CHOICES)
    return [
        {**options, "seed": None if seed is None else (seed + n) % (1 << 64)} for n in range(count)
    ]


def _stops(fields: Fields) -> list[str]:
    stop = fields.take("stop", [])
    stops = stop if isinstance(stop, list) else [stop]
    if len(stops) > MAX_STOPS or not all(
        isinstance(text, str) and 0 < len(text) <= MAX_STOP_CHARACTERS for text in stops
    ):
        raise fields.error(
            "stop", f"must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"
        )
    return stops
