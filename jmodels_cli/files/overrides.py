"""`--override-key`, which sets or removes metadata keys as a file is opened.

`--help` imports it, so it imports NumPy only to use it.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jmodels_cli.errors import JModelsError, check_text, did_you_mean

# llama.cpp's --override-kv puts one of these before a value.
_TYPE_PREFIXES = "int:", "float:", "bool:", "str:"

Given = str | Iterable[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Overrides:
    """Each key has its value as text, which is empty to remove it."""

    pairs: tuple[tuple[str, str], ...] = ()

    @staticmethod
    def parse(given: Given) -> "Overrides":
        """Takes KEY=VALUE, several of those, or a mapping in which None removes a key."""
        if isinstance(given, Mapping):
            given = [f"{key}={_written(value)}" for key, value in given.items()]
        if isinstance(given, str) or not isinstance(given, Iterable):
            given = [] if given is None else [given]
        values = {}
        for item in given:
            key, _, value = check_text("a key to override", item).partition("=")
            if not key.strip():
                raise JModelsError(f"{item!r} names no key to override; write KEY=VALUE")
            values[key.strip()] = value
        return Overrides(tuple(sorted(values.items())))

    @property
    def digest(self) -> str | None:
        """Names them in the keys of caches."""
        if not self.pairs:
            return None
        return f"keys-{hashlib.sha256(ascii(self.pairs).encode()).hexdigest()[:16]}"

    def apply(self, keys: dict[str, Any]) -> None:
        for key, text in self.pairs:
            if text:
                keys[key] = _value(key, text, keys.get(key))
            elif keys.pop(key, None) is None:
                from jmodels_cli.reporting import log

                log.warning(
                    "the model file has no key %s to remove%s", key, did_you_mean(key, keys)
                )


NO_OVERRIDES = Overrides()


def _written(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str | os.PathLike):
        return f"str:{value}"
    try:
        return json.dumps(value, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError):
        raise JModelsError(f"a key cannot be set to {value!r}") from None


def _value(key: str, text: str, old: object) -> object:
    """Text is read as JSON where it can be, unless the key holds a string now."""
    prefix = next((prefix for prefix in _TYPE_PREFIXES if text.startswith(prefix)), "")
    text = text.removeprefix(prefix)
    if prefix == "str:" or (isinstance(old, str) and not prefix):
        return text
    value: object = text
    with suppress(ValueError, RecursionError):
        value = json.loads(text.lower() if text in ("True", "False") else text)
    if isinstance(value, int | float) or (isinstance(value, str) and old is None and not prefix):
        return value
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return [item.encode(errors="replace") for item in value]
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        import numpy as np

        if (array := np.array(value)).dtype != object:
            return array
    raise JModelsError(f"{key} cannot be {text!r}; give a number, true, false, or a list of them")
