"""Pydantic's `Decimal`, whose schema allows more than Pydantic accepts.

It is a number or a string. In some versions the string has a pattern that looks ahead, which
llguidance cannot do. In others it has none, and only the class shows that it is not just any text.
"""

import re
from typing import Any

from jmodels_cli.chat.json_schema import Schema
from jmodels_cli.errors import JModelsError, first_line

_PATTERN_START = "^(?!^[-+.]*$)[+-]?0*"
_MOST_DIGITS = 30


def schema_of_class(model: Any) -> Schema:
    try:
        from pydantic.json_schema import GenerateJsonSchema

        class WithDecimals(GenerateJsonSchema):
            def decimal_schema(self, schema: Any) -> Any:
                number = super().decimal_schema(schema)["anyOf"][0]
                digits = schema.get("max_digits")
                places = schema.get("decimal_places")
                whole = None if digits is None else digits - (places or 0)
                return {"anyOf": _alternatives(number, whole, places)}

        return model.model_json_schema(schema_generator=WithDecimals)
    except Exception as error:  # A class can raise anything.
        raise JModelsError(
            f"json_schema takes a class only if Pydantic can describe it: {first_line(error)}"
        ) from None


def narrowed(part: dict[str, Any]) -> dict[str, Any]:
    """Restates a schema that has Pydantic's pattern, and returns any other as it is."""
    match part:
        case {"anyOf": [{"type": "number"} as number, {"pattern": str(pattern)}, *others]} if (
            pattern.startswith(_PATTERN_START)
        ):
            return part | {"anyOf": _alternatives(number, *_limits(pattern)) + others}
        case {"pattern": str(pattern)} if pattern.startswith(_PATTERN_START):
            return part | {"pattern": _pattern(*_limits(pattern))}
    return part


def _limits(pattern: str) -> tuple[int | None, int | None]:
    """Returns how many digits Pydantic's pattern allows before the point, and after it."""
    whole = re.search(r"\(\?:\\d\{0,(\d{1,2})\}", pattern)
    places = re.search(r"\\\.\??\\d\{0,(\d{1,2})\}", pattern)
    return int(whole[1]) if whole else None, int(places[1]) if places else None


def _alternatives(number: Schema, whole: int | None, places: int | None) -> list[Schema]:
    """Only the number can be held to bounds, and only the string to a count of digits."""
    if number != {"type": "number"}:
        return [number]
    text = {"type": "string", "pattern": _pattern(whole, places)}
    return [number, text] if whole is None and places is None else [text]


def _pattern(whole: int | None, places: int | None) -> str:
    if whole is None:
        sizes = [(_MOST_DIGITS, _MOST_DIGITS if places is None else places)]
    elif places is None:  # The limit is on both parts together.
        sizes = [(size, whole - size) for size in range(whole + 1)]
    else:
        sizes = [(whole, places)]
    forms = (
        (f"[0-9]{{1,{before}}}" if before else "0") + (rf"(\.[0-9]{{1,{after}}})?" if after else "")
        for before, after in sizes
    )
    return f"^-?({'|'.join(forms)})$"
