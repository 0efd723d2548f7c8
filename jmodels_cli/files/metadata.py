"""Typed, range-checked access to a GGUF file's keys."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.errors import JModelsError, check_integer, check_number

# Sizes reach C as 32-bit integers, and some are added together there.
MAX_SIZE = 1 << 24
MAX_FLOAT = float(np.finfo(np.float32).max)


class Metadata:
    """A file's keys, or those under a prefix. A missing key with no default is an error."""

    def __init__(
        self, values: dict[str, Any], prefix: str = "", read: set[str] | None = None
    ) -> None:
        self._values = values
        self.prefix = prefix
        self._read = set() if read is None else read

    def section(self, name: str) -> "Metadata":
        return Metadata(self._values, f"{self.prefix}{name}.", self._read)

    def unread(self) -> list[str]:
        """Lists the keys under the prefix that nobody has asked for."""
        unread = sorted(self._values.keys() - self._read)
        return [key.removeprefix(self.prefix) for key in unread if key.startswith(self.prefix)]

    def skip(self, *prefixes: str) -> None:
        """Marks keys as ones that no logit depends on."""
        self._read.update(self.prefix + key for key in self.unread() if key.startswith(prefixes))

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self._values

    def value(self, key: str) -> object:
        return self._get(key, None)

    def scalars(self) -> dict[str, Any]:
        return {k: v for k, v in self._values.items() if isinstance(v, str | int | float)}

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(self.prefix + key), np.ndarray)

    def integer(
        self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        return check_integer(self._label(key), self._scalar(key, default), least, most)

    def integer_at(
        self, key: str, index: int, count: int, default: int | None = None, least: int = 1
    ) -> int:
        """Returns one of an array of `count`, or the single number that stands for them all."""
        value = (
            self.integers(key, count)[index].item()
            if self.is_array(key)
            else self._scalar(key, default)
        )
        return check_integer(
            self._label(key), int(value) if isinstance(value, bool) else value, least, MAX_SIZE
        )

    def is_among(self, key: str, choices: tuple[object, ...]) -> bool:
        """Says whether the value, or each one in an array, is one of the choices."""
        items = self.numbers(key, None).tolist() if self.is_array(key) else [self._get(key, None)]
        return all(item in choices for item in items)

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
        """Returns an array of `count` numbers, or of any length if that is None."""
        if default is not None and key not in self:
            return np.full(count or 0, default)
        value = self._get(key, None)
        if not isinstance(value, np.ndarray) or count not in (None, len(value)):
            raise JModelsError(f"{self._label(key)} must be an array of {count or 'some'} numbers")
        return value

    def floats(self, key: str, count: int, default: float) -> NDArray[np.float32]:
        """Returns an array as `numbers` does, with infinity for what float32 cannot hold."""
        with np.errstate(all="ignore"):
            return self.numbers(key, count, default).astype(np.float32)

    def integers(self, key: str, count: int | None, default: int | None = None) -> NDArray[Any]:
        """Returns an array as `numbers` does, but of whole numbers or flags."""
        value = self.numbers(key, count, default)
        if value.dtype.kind == "f" and len(value):
            raise JModelsError(f"{self._label(key)} must be an array of whole numbers")
        return value.astype(np.uint8) if value.dtype.kind == "b" else value  # Flags index as masks.

    def _scalar(self, key: str, default: object) -> object:
        value = self._get(key, default)
        if isinstance(value, list | np.ndarray):
            raise JModelsError(f"{self._label(key)} is an array, which jmodels cannot use there")
        return value

    def _get(self, key: str, default: object) -> object:
        self._read.add(self.prefix + key)
        value = self._values.get(self.prefix + key, default)
        if value is None:
            raise JModelsError(f"the model file lacks the key {self.prefix}{key}")
        return value

    def _label(self, key: str) -> str:
        return f"the model file's {self.prefix}{key}"
