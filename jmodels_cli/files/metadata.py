"""Typed, range-checked access to a GGUF file's keys."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.errors import JModelsError, check_integer, check_number

# Sizes reach C as 32-bit integers, and some are added together there.
MAX_SIZE = 1 << 24
MAX_FLOAT = float(np.finfo(np.float32).max)


class Metadata:
    """Without a default, a missing key is an error."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix

    def section(self, name: str) -> "Metadata":
        return Metadata(self._values, f"{self._prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(self._prefix + key), np.ndarray)

    def integer(
        self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        return check_integer(self._label(key), self._scalar(key, default), least, most)

    def number(self, key: str, default: float | None = None, least: float = 0) -> float:
        return check_number(self._label(key), self._scalar(key, default), least, MAX_FLOAT)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._scalar(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise JModelsError(f"{self._label(key)} must be a string")
        return value

    def strings(self, key: str) -> list[bytes]:
        value = self._get(key, None)
        if not isinstance(value, list):
            raise JModelsError(f"{self._label(key)} must be an array of strings")
        return value

    def numbers(self, key: str, count: int | None, default: float | None = None) -> NDArray[Any]:
        """An array of `count` numbers, or of any length if that is None."""
        if default is not None and key not in self:
            return np.full(count or 0, default)
        value = self._get(key, None)
        if not isinstance(value, np.ndarray) or count not in (None, len(value)):
            raise JModelsError(f"{self._label(key)} must be an array of {count or 'some'} numbers")
        return value

    def _scalar(self, key: str, default: object) -> object:
        value = self._get(key, default)
        if isinstance(value, list | np.ndarray):
            raise JModelsError(f"{self._label(key)} is an array, which jmodels cannot use there")
        return value

    def _get(self, key: str, default: object) -> object:
        value = self._values.get(self._prefix + key, default)
        if value is None:
            raise JModelsError(f"the model file lacks the key {self._prefix}{key}")
        return value

    def _label(self, key: str) -> str:
        return f"the model file's {self._prefix}{key}"
