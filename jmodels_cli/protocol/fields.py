"""Reads a request's fields. One that nothing reads is refused, since it might change the answer."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from jmodels_cli.errors import JModelsError, check_flag, check_integer, check_number
from jmodels_cli.protocol.errors import ApiError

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
