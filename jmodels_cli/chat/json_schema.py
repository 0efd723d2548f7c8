"""Reads JSON schemas: what types they allow, and which values are the same."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from jmodels_cli.errors import JModelsError

Schema = Any  # It is a dict or a bool, but it comes from a stranger and may be anything.

TYPES = "object", "array", "string", "number", "integer", "boolean", "null"
MAX_BRANCHES = 5000
MAX_SECONDS = 5

_MAPS = "properties", "$defs"
_LISTS = "anyOf", "prefixItems", "others"


class SchemaError(JModelsError):
    """`of_tools` says that the schema is a tool's, and not the answer's."""

    of_tools = False


def moved(schema: Schema, place: str) -> Schema:
    """Returns a normal form whose references still hold once it is put at `place` in another."""
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key == "$ref":
            result[key] = place + value[1:]
        elif key in _MAPS:
            result[key] = {name: moved(item, place) for name, item in value.items()}
        elif key in _LISTS:
            result[key] = [moved(item, place) for item in value]
        elif key == "items":
            result[key] = moved(value, place)
    return result


def identity(value: object) -> Hashable:
    """Returns the same for values that are equal as JSON, where 1 is 1.0 and is not true."""
    if isinstance(value, dict):
        return "object", frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return "array", tuple(map(identity, value))
    return isinstance(value, bool), value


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
    """Splits a schema into alternatives that each have one `type`, and perhaps a `const`. They are
    exact for a normal form, and for any other schema good enough to tell types by."""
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
                if part.keys() <= {"$defs"}:  # The values of a long enum then cost no budget.
                    yield from split(alternative)
                    continue
                for branch in split(alternative):
                    yield from split(_merged(branch, part))
        else:
            types = _types(part)
            if "const" in part or "enum" in part:
                values = [part["const"]] if "const" in part else part["enum"]
                part.pop("enum", None)
                allowed = (value for value in values if has_type(value, set(types)))
                yield from (part | {"type": type_of(value), "const": value} for value in allowed)
            else:
                if patterned := part.get("patternProperties"):
                    others = [part.get("additionalProperties", True), *patterned.values()]
                    part["additionalProperties"] = {"anyOf": others}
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
    adds_null = schema.get("nullable") is True and "null" not in types
    return [*types, "null"] if adds_null else types


def _resolved(reference: str, root: Schema) -> Schema:
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise LookupError
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root[int(key) if isinstance(root, list) else key]
    return {} if root is True else root


def _merged(first: dict[str, Any], second: dict[str, Any]) -> Schema:
    """Joins the keywords that bear on types. Of any other keyword, it keeps the second's."""
    result = first | second
    if "type" in first and "type" in second:
        ours = set(_types(first))
        theirs = set(_types(second))
        shared = ours & theirs
        if "integer" in ours | theirs and has_type(0, ours) and has_type(0, theirs):
            shared.add("integer")
        result["type"] = sorted(shared)
    if "allOf" in first and "allOf" in second:
        result["allOf"] = [*first["allOf"], *second["allOf"]]
    if "properties" in first and "properties" in second:
        members = first["properties"] | second["properties"]
        for name in first["properties"].keys() & second["properties"].keys():
            members[name] = {"allOf": [first["properties"][name], second["properties"][name]]}
        result["properties"] = members
    return result
