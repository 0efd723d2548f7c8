"""Reads JSON schemas: what types they allow, and how to put them to llguidance."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from jmodels_cli.errors import JModelsError

Schema = Any  # It is a dict or a bool, but it comes from a stranger and may be anything.

TYPES = "object", "array", "string", "number", "integer", "boolean", "null"
MAX_BRANCHES = 2000

_MAPS = "properties", "patternProperties", "$defs", "definitions"
_LISTS = "anyOf", "oneOf", "allOf", "prefixItems"
_SINGLES = "items", "additionalProperties"
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions"}

_HEX, _BYTE = "[0-9a-f]", r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|([1-9][0-9]{_LEAP}|[2468]000|[13579][26]00|[2468][48]00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,40}[a-zA-Z0-9])?"
_IPV4, _IPV6 = rf"({_BYTE}\.){{3}}{_BYTE}", f"({_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


# Each pattern allows the usual spellings of its format. llguidance has these formats built in, so
# their patterns serve only where a string is not written as JSON.
BUILT_IN_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P([0-9]{1,6}[DW]|([0-9]{1,6}D)?T[0-9]{1,6}(H([0-9]{1,6}M)?|M([0-9]{1,6}S)?|S))",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,20}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,4}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"[a-z]+://{_LABEL}(\.{_LABEL})*(:[0-9]{{1,4}})?(/[a-zA-Z0-9._~!$&()*+,;=:@/?-]*)?",
    "uuid": _uuid(_HEX, _HEX),
}
PYDANTIC_FORMATS = {
    "base64": "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}[a-zA-Z0-9+/=]=)?",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    "ipvanyaddress": f"({_IPV4}|{_IPV6})",
    **{f"uuid{version}": _uuid(version, "[89ab]") for version in "1345678"},
}
_DECIMAL_START = "^(?!^[-+.]*$)[+-]?0*"


class SchemaError(JModelsError):
    """`of_tools` says that the schema is a tool's, and not the answer's."""

    of_tools = False


def rewritten(schema: Schema, change: Callable[[dict[str, Any]], Schema]) -> Schema:
    """Applies a change to a copy of each schema within a schema, from the top down."""
    if not isinstance(schema, Mapping):
        return schema
    result = change(dict(schema))
    for key, value in result.items():
        if key in _MAPS and isinstance(value, Mapping):
            result[key] = {name: rewritten(item, change) for name, item in value.items()}
        elif key in _LISTS and isinstance(value, list):
            result[key] = [rewritten(item, change) for item in value]
        elif key in _SINGLES:
            result[key] = rewritten(value, change)
    return result


def moved(schema: Schema, place: str) -> Schema:
    """Returns a schema whose references still hold once it is put at `place` within another."""

    def change(part: dict[str, Any]) -> Schema:
        part.pop("$id", None)
        if re.match("#(/|$)", str(part.get("$ref"))):
            part["$ref"] = place + part["$ref"][1:]
        return part

    return rewritten(schema, change)


def enforceable(schema: Schema) -> Schema:
    """Restates what Pydantic writes and llguidance lacks, so that Pydantic accepts the answer."""

    def change(part: dict[str, Any]) -> Schema:
        # An unknown format is only an annotation.
        if isinstance(format := part.get("format"), str) and format not in BUILT_IN_FORMATS:
            del part["format"]
            if format in PYDANTIC_FORMATS:
                part.setdefault("pattern", f"^{PYDANTIC_FORMATS[format]}$")
        # No grammar can keep items apart. A set merges repeats, unless it needs a certain size.
        if part.get("minItems", 0) in (0, 1) or not part.get("uniqueItems"):
            part.pop("uniqueItems", None)
        if "discriminator" in part and "oneOf" in part and "anyOf" not in part:
            tag = {"required": [part.pop("discriminator")["propertyName"]]}
            part["anyOf"] = [branch | tag for branch in part.pop("oneOf")]
        if "propertyNames" in part and not part.keys() & {"properties", "patternProperties"}:
            _spell_out_keys(part, branches(part.pop("propertyNames"), schema))
        _narrow_decimal(part)
        return part

    return rewritten(schema, change)


def _spell_out_keys(part: dict[str, Any], keys: list[dict[str, Any]]) -> None:
    values, names, patterns = part.get("additionalProperties", True), [], []
    for key in keys:
        if "const" in key:
            names.append(str(key["const"]))
        elif key["type"] == "string":
            lengths = f".{{{key.get('minLength', 0)},{key.get('maxLength', '')}}}"
            known = (BUILT_IN_FORMATS | PYDANTIC_FORMATS).get(key.get("format", ""), lengths)
            patterns.append(key.get("pattern", f"^{known}$"))
    part["properties"] = dict.fromkeys(names, values)
    part["patternProperties"] = dict.fromkeys(patterns, values)
    part["additionalProperties"] = False
    if not patterns:
        del part["patternProperties"]


def _narrow_decimal(part: dict[str, Any]) -> None:
    """Pydantic's Decimal is a number or a string. Depending on the version, the string has either
    no pattern at all, or one that looks ahead, which llguidance cannot do."""
    match part:
        case {"anyOf": [{"type": "number", **bounds}, {"type": "string", **text}, *others]}:
            pattern = str(text.pop("pattern", _DECIMAL_START))
            if not text and pattern.startswith(_DECIMAL_START):
                # Only the number has the bounds, and only the string has the count of digits.
                finite: Schema = {"type": "number", "minimum": -1e15, "maximum": 1e15}
                number = [finite | bounds] if bounds or "{" not in pattern else []
                string = [] if bounds else [{"type": "string", "pattern": pattern}]
                part["anyOf"] = number + string + others
        case {"pattern": str(pattern)} if pattern.startswith(_DECIMAL_START):
            whole = re.search(r"\(\?:\\d\{0,(\d{1,2})\}", pattern)
            places = re.search(r"\\\.\??\\d\{0,(\d{1,2})\}", pattern)
            most = int(whole[1]) if whole else 30
            sizes = [(most, int(places[1]) if places else 30)]
            if whole and not places:  # The limit is on both parts together.
                sizes = [(size, most - size) for size in range(most + 1)]
            forms = (
                (f"[0-9]{{1,{before}}}" if before else "0")
                + (rf"(\.[0-9]{{1,{after}}})?" if after else "")
                for before, after in sizes
            )
            part["pattern"] = f"^-?({'|'.join(forms)})$"


def closed(schema: Schema) -> Schema:
    """Allows an object only the properties that it lists, since a tool takes no others."""

    def change(part: dict[str, Any]) -> Schema:
        listed = part.get("properties")
        is_whole = not part.keys() & {"anyOf", "oneOf", "$ref", "minProperties"}
        if isinstance(listed, Mapping) and is_whole and set(part.get("required", ())) <= {*listed}:
            part.setdefault("additionalProperties", False)
        return part

    # Each part of an intersection would forbid the properties of the others.
    return schema if '"allOf"' in json.dumps(schema) else rewritten(schema, change)


def type_of(value: object) -> str:
    names = {dict: "object", list: "array", str: "string", float: "number", int: "integer"}
    return "null" if value is None else names.get(type(value), "boolean")


def has_type(value: object, types: set[str]) -> bool:
    """Any number counts as being of either numeric type."""
    numeric = {"number", "integer"}
    return type_of(value) in types or (type_of(value) in numeric and bool(types & numeric))


def types_allowed(schema: Schema, root: Schema) -> set[str]:
    """Returns the types that a schema's values may have, or all of them if it cannot be read."""
    with suppress(SchemaError):
        return {branch["type"] for branch in branches(schema, root)}
    return set(TYPES)


def branches(schema: Schema, root: Schema) -> list[dict[str, Any]]:
    """Splits a schema into alternatives that each have one `type`, and perhaps a `const`."""
    budget = iter(range(MAX_BRANCHES))

    def split(part: Schema) -> Iterator[dict[str, Any]]:
        if next(budget, None) is None:
            raise SchemaError("a JSON schema has too many alternatives")
        if part is False:
            return
        part = {} if part is True else {**part}
        if "$ref" in part:
            yield from split(_merged(_resolved(part.pop("$ref"), root), part))
        elif part.get("allOf"):
            first, *others = part.pop("allOf")
            for branch in split(first):
                yield from split(_merged(branch, part) | {"allOf": others})
        elif key := next((key for key in ("anyOf", "oneOf") if key in part), None):
            for alternative in part.pop(key):
                for branch in split(alternative):
                    yield from split(_merged(branch, part))
        else:
            types = _types(part)
            if "const" in part or "enum" in part:
                values = [part["const"]] if "const" in part else part["enum"]
                allowed = (value for value in values if has_type(value, set(types)))
                yield from ({"type": type_of(value), "const": value} for value in allowed)
            else:
                yield from (part | {"type": name} for name in types)

    try:
        return list(split(schema))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise SchemaError("a JSON schema is not valid, or refers to itself without end") from None


def _types(schema: dict[str, Any]) -> list[str]:
    named = schema.get("type", TYPES)
    # Some clients write types in capitals, and OpenAPI's `nullable` in place of a type.
    types = [name.lower() for name in ([named] if isinstance(named, str) else named)]
    if not set(types) <= set(TYPES):
        raise ValueError
    return types + ["null"] * (schema.get("nullable") is True and "null" not in types)


def _resolved(reference: str, root: Schema) -> Schema:
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise LookupError
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root[int(key) if isinstance(root, list) else key]
    return {} if root is True else root


def _merged(first: dict[str, Any], second: dict[str, Any]) -> Schema:
    """Returns a schema for the values that both allow."""
    result = first | second
    for key in (first.keys() & second.keys()) - _ANNOTATIONS:
        if key == "type":
            wide = {*_types(first), *_types(second)}
            result[key] = [
                name
                for name in TYPES
                if name in wide
                and all(
                    {name, name.replace("integer", "number")} & {*_types(s)}
                    for s in (first, second)
                )
            ]
        elif key in ("required", "allOf"):
            result[key] = [*first[key], *second[key]]
        elif key == "properties":
            both = {
                n: {"allOf": [s, second[key][n]]} for n, s in first[key].items() if n in second[key]
            }
            result[key] = first[key] | second[key] | both
        elif key.startswith(("min", "max")):
            result[key] = (max if key.startswith("min") else min)(first[key], second[key])
        elif first[key] != second[key]:
            raise SchemaError(f"a JSON schema combines two values of {key}")
    return result
