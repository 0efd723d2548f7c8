"""The one exception that users see, and the checks of their arguments that raise it."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, cast

MAX_MESSAGE = 1000


class JModelsError(Exception):
    """Something that a user can cause and cure. The message is one line."""

    def __init__(self, message: str = "") -> None:
        super().__init__(one_line(message))


class OutOfMemoryError(JModelsError):
    """The same request may succeed later, or on another machine."""


def one_line(message: str) -> str:
    """Messages quote files from strangers, who must not get to send a terminal commands."""
    if len(message) > MAX_MESSAGE:
        message = f"{message[: MAX_MESSAGE // 2]} ... {message[-MAX_MESSAGE // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)


def first_line(error: object) -> str:
    """Shortens another library's exception to its first line."""
    return next((line for line in str(error).splitlines() if line), type(error).__name__)


def mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns the end of a message that names the nearest, if any is near."""
    from difflib import get_close_matches

    return "".join(f"; did you mean {near}?" for near in get_close_matches(name, list(known), 1))


def check_integer(name: str, value: object, least: float, most: float = math.inf) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise JModelsError(f"{name} must be an integer {_span(least, most)}, not {value!r}")
    return int(value)


def check_number(name: str, value: object, least: float, most: float) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not least <= cast(float, value) <= most
    ):
        raise JModelsError(f"{name} must be a number {_span(least, most)}, not {value!r}")
    return float(value)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise JModelsError(f"{name} must be True or False, not {value!r}")
    return value


def check_text(name: str, value: object) -> str:
    """Returns the text to use in place of `value`."""
    if not isinstance(value, str):
        raise JModelsError(f"{name} must be a string, not {type(value).__name__}")
    return well_formed(value)


def well_formed(text: str) -> str:
    """Replaces half of a surrogate pair with U+FFFD, and joins a whole one. JavaScript leaves a
    half where it cuts a string inside an emoji."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def well_formed_within(value: Any) -> Any:
    """Returns a copy of nested lists and dicts, with each string made `well_formed`."""
    if isinstance(value, Mapping):
        return {well_formed_within(key): well_formed_within(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(well_formed_within, value))
    if isinstance(value, tuple):
        return tuple(map(well_formed_within, value))
    return well_formed(value) if isinstance(value, str) else value


def _span(least: float, most: float) -> str:
    return f"of {least} or more" if most == math.inf else f"from {least} to {most}"
