"""The one exception that users see, and the checks of their arguments that raise it."""

import math
from numbers import Integral, Real
from typing import cast


class JModelsError(Exception):
    """Something that a user can cause and cure. The message is one line."""


def check_integer(name: str, value: object, least: int, most: float = math.inf) -> int:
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
    if not isinstance(value, str):
        raise JModelsError(f"{name} must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise JModelsError(f"{name} is not valid UTF-8 at character {error.start}") from None
    return value


def _span(least: float, most: float) -> str:
    return f"of {least} or more" if most == math.inf else f"from {least} to {most}"
