"""Reads a JSON schema of any draft, or as Pydantic or OpenAPI writes it, into one dialect.

That dialect is draft 2020-12 with no annotations. `$ref` is an index into a list, `const` is an
`enum`, `type` is a list, and dependencies are written with `if`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from jmodels_cli.chat.json_schema import TYPES, Schema, SchemaError
from jmodels_cli.chat.schemas.decimals import narrowed
from jmodels_cli.chat.schemas.patterns import FORMATS

_BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
_SINGLES = (
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_LISTS = "allOf", "anyOf", "oneOf", "prefixItems"
_MAPS = "properties", "patternProperties"
_DEPENDENCIES = "dependencies", "dependentRequired", "dependentSchemas"
_COUNTS = [
    end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
]
_REFUSED = "$dynamicRef", "$recursiveRef"
_MOST_DIGITS = 400


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 10**_MOST_DIGITS


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_BOUNDS, _is_number),
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
    **dict.fromkeys(_SINGLES, lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys([*_LISTS, "enum"], lambda value: isinstance(value, list)),
    **dict.fromkeys([*_MAPS, *_DEPENDENCIES], lambda value: isinstance(value, dict)),
    **dict.fromkeys(["$ref", "pattern", "format"], lambda value: isinstance(value, str)),
    "type": lambda value: _is_names(value) and {name.lower() for name in value} <= {*TYPES},
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "required": _is_names,
    "uniqueItems": lambda value: isinstance(value, bool),
    "const": lambda value: True,
}


def unwrapped(schema: Schema) -> Schema:
    """Returns the schema within one of OpenAI's wrappers, or else the schema itself."""
    match schema:
        case {"type": "json_schema", "json_schema": inner}:
            return unwrapped(inner)
        case {"type": "json_schema" | "json_object", "schema": inner}:
            return inner
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"json_schema": inner} | {"schema": inner} if not schema.keys() & _CHECKS.keys():
            return unwrapped(inner)
    return schema


def read(root: Schema) -> list[Schema]:
    """Returns the schema, and after it those that its references lead to."""
    return _Reader(root).schemas()


class _Reader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._named: dict[str, Schema] = {}  # It maps URIs to the schemas that declare them.
        self._bases: dict[int, str] = {}  # It maps each part's `id` to its base URI.
        self._targets = [root]
        self._indices = {id(root): 0}
        self._index(root, "")

    def schemas(self) -> list[Schema]:
        # Reading a reference adds its target to the list.
        return [self._read(target) for target in self._targets]

    def _index(self, part: Schema, base: str) -> None:
        if not isinstance(part, dict):
            return
        name = part.get("$id", part.get("id"))
        if isinstance(name, str):
            base, anchor = _joined(base, name)
            self._named.setdefault(f"{base}#{anchor}", part)
        for key in part.keys() & {"$anchor", "$dynamicAnchor"}:
            self._named[f"{base}#{part[key]}"] = part
        self._named.setdefault(f"{base}#", part)
        self._bases[id(part)] = base
        for key, value in part.items():
            if key in (*_MAPS, *_DEPENDENCIES, "$defs", "definitions") and isinstance(value, dict):
                value = list(value.values())
            elif key not in _SINGLES + _LISTS:
                continue
            for child in value if isinstance(value, list) else [value]:
                self._index(child, base)

    def _target(self, part: Schema, reference: str) -> int:
        base, fragment = _joined(self._bases.get(id(part), ""), reference)
        found = self._named.get(f"{base}#{fragment}")
        if fragment.startswith("/"):
            found = _followed(self._named.get(f"{base}#"), fragment)
        # Generators of schemas often give each part an id, and still point from the root.
        if found is None and reference.startswith("#/"):
            found = _followed(self._root, fragment)
        if found is None:
            raise SchemaError(f"a JSON schema's $ref leads to no part of it: {reference[:100]!r}")
        if id(found) not in self._indices:
            self._indices[id(found)] = len(self._targets)
            self._targets.append(found)
        return self._indices[id(found)]

    def _read(self, given: Schema) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise SchemaError(f"a JSON schema has {given!r:.40} in place of a schema")
        if refused := given.keys() & _REFUSED:
            raise SchemaError(f"a JSON schema's {min(refused)} cannot be enforced")
        part = {key: value for key, value in _modern(given).items() if key in _CHECKS}
        for key, value in part.items():
            if not _CHECKS[key](value):
                raise SchemaError(f"a JSON schema's {key} cannot be {value!r:.40}")
        part = narrowed(part)
        for key, value in part.items():
            if key in _SINGLES:
                part[key] = self._read(value)
            elif key in _LISTS:
                part[key] = list(map(self._read, value))
            elif key in _MAPS:
                part[key] = {name: self._read(child) for name, child in value.items()}
            elif key in _COUNTS:
                part[key] = int(value)
        if "$ref" in part:
            part["$ref"] = self._target(given, part["$ref"])
        if "type" in part:
            # Some clients write types in capitals, and OpenAPI's `nullable` in place of a type.
            part["type"] = [name.lower() for name in part["type"]]
            if given.get("nullable") is True:
                part["type"].append("null")
        if part.get("format") not in FORMATS:  # An unknown format is an annotation.
            part.pop("format", None)
        if more := self._conditions(given):
            part["allOf"] = [*part.get("allOf", ()), *more]
        if "const" in part and "enum" not in part:
            part["enum"] = [part["const"]]
        return {key: value for key, value in part.items() if key not in ("const", *_DEPENDENCIES)}

    def _conditions(self, given: dict[str, Any]) -> list[Schema]:
        """Returns schemas that stand for the keywords that the dialect lacks."""
        conditions: list[Schema] = []
        if "const" in given and "enum" in given:
            conditions.append({"enum": [given["const"]]})
        for key in _DEPENDENCIES:
            for name, needs in given.get(key, {}).items():
                then = self._read({"required": needs} if isinstance(needs, list) else needs)
                conditions.append({"if": {"type": ["object"], "required": [name]}, "then": then})
        match given:
            case {"discriminator": {"propertyName": str(tag)}}:
                conditions.append({"required": [tag]})
        return conditions


def _joined(base: str, reference: str) -> tuple[str, str]:
    address, fragment = urldefrag(reference)
    return urljoin(base, address), unquote(fragment)


def _followed(schema: Schema, pointer: str) -> Schema:
    with suppress(LookupError, TypeError, ValueError):
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            schema = schema[int(key) if isinstance(schema, list) else key]
        return schema
    return None


def _modern(given: dict[str, Any]) -> dict[str, Any]:
    """Restates the keywords that older drafts write in another way."""
    part = dict(given)
    if isinstance(part.get("required"), bool):  # Draft 3's flag means nothing in later drafts.
        del part["required"]
    if isinstance(part.get("type"), str):
        part["type"] = [part["type"]]
    for bound, flag in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
            part[flag] = part.pop(bound)
    others = part.pop("additionalItems", None)
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items")
        if others is not None:
            part["items"] = others
    return part
