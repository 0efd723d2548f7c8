"""Restates a JSON schema in the form that grammar.py writes rules for.

A normal form is a list of definitions. Each is an `anyOf` of branches that have one type and some
value, and whose children are references. Beside the usual keywords, a branch may have these:

| Type | Keyword | Meaning |
|---|---|---|
| string | `patterns`, `notPatterns`, `notTexts` | It matches all of the first, and no others. |
| string | `besides` | The types of the other branches |
| number | `range`, `places`, `ending` | See numbers.py. |
| object | `others` | Unlisted members: references, each with a string branch for its `keys` |
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, takewhile
from typing import Any

from jmodels_cli.chat.json_schema import Schema, SchemaError, type_of
from jmodels_cli.chat.schemas.cases import Case, Splitter
from jmodels_cli.chat.schemas.dialects import read, unwrapped
from jmodels_cli.chat.schemas.numbers import Numbers
from jmodels_cli.chat.schemas.patterns import FORMATS, translated

# With more patternProperties than this, a name may match only one of them.
MAX_OVERLAPPING_PATTERNS = 4
MAX_DEPTH = 300
_NO_LIMIT = 1 << 24  # No reply is this long.
_MOST_IN_HOSTNAME = 253
_PLACE = "#/$defs/"

Branch = dict[str, Any]
HasText = Callable[[Branch], bool]  # It says whether any text satisfies a string branch.


def normal_form(schema: Schema, has_text: HasText, only_objects: bool = False) -> Schema:
    """Raises a SchemaError that names any keyword that cannot be enforced."""
    try:
        targets = read(unwrapped(json.loads(json.dumps(schema, allow_nan=False))))
        root = [targets[0], {"type": ["object"]} if only_objects else True]
        definitions = _Definitions(Splitter(targets), has_text).starting_from(root)
    except RecursionError:
        raise SchemaError(
            "a JSON schema is nested too deeply, or has a $ref that leads back to itself"
        ) from None
    except (OverflowError, TypeError, ValueError) as error:
        raise SchemaError(f"the JSON schema is not valid: {error}") from None
    inhabited = _inhabited(definitions)
    if (start := f"{_PLACE}0") not in inhabited:
        keywords = ", ".join(targets[0]) if isinstance(targets[0], dict) else "false"
        raise SchemaError(f"a JSON schema allows no value at all, given its {keywords}")
    pruned = {
        place.removeprefix(_PLACE): {"anyOf": list(_pruned(branches, inhabited))}
        for place, branches in definitions.items()
    }
    return {"$ref": start, "$defs": pruned}


class _Definitions:
    def __init__(self, splitter: Splitter, has_text: HasText) -> None:
        self._has_text = has_text
        self._splitter = splitter
        self._places: dict[frozenset[str], str] = {}
        self._asked: list[tuple[str, Sequence[Schema]]] = []

    def starting_from(self, root: list[Schema]) -> dict[str, list[Branch]]:
        self._reference(root)
        definitions: dict[str, list[Branch]] = {}
        for _ in range(MAX_DEPTH + 1):
            # Making a branch asks for the definitions of its children.
            level = self._asked
            self._asked = []
            definitions |= {place: self._branches(schemas) for place, schemas in level}
        if self._asked:
            raise SchemaError(
                f"a JSON schema is nested too deeply: the limit is {MAX_DEPTH} levels"
            )
        return definitions

    def _reference(self, schemas: Sequence[Schema]) -> Schema:
        distinct = {json.dumps(schema): schema for schema in schemas if schema not in (True, {})}
        if (key := frozenset(distinct)) not in self._places:
            self._places[key] = f"{_PLACE}{len(self._places)}"
            self._asked.append((self._places[key], list(distinct.values())))
        return {"$ref": self._places[key]}

    def _branches(self, schemas: Sequence[Schema]) -> list[Branch]:
        branches: list[Branch] = []
        constants: dict[str, list[Any]] = {}
        for case in self._splitter.cases(schemas):
            if case.type == "object":
                branches.append(self._object(case))
            elif case.type == "array":
                branches += self._arrays(case)
            elif case.value:
                value = case.value[0]
                if case.type == "number" and Numbers.of(case.parts).is_integer:
                    value = int(value)
                constants.setdefault(type_of(value), []).append(value)
            elif case.type == "string":
                branches += self._strings(case)
            else:
                branches += Numbers.of(case.parts).branches()
        branches += [{"type": name, "enum": values} for name, values in constants.items()]
        others = sorted({branch["type"] for branch in branches} - {"string"})
        branches = [b | {"besides": others} if b["type"] == "string" else b for b in branches]
        return list({json.dumps(branch): branch for branch in branches}.values())

    def _arrays(self, case: Case) -> list[Branch]:
        for part in case.parts:
            if "contains" in part and (part.get("minContains", 1) or "maxContains" in part):
                raise SchemaError("a JSON schema's contains cannot be enforced")
        *prefix, rest = (self._reference(case.item(at)) for at in range(case.prefix_length + 1))
        branch = {"type": "array", "prefixItems": prefix, "items": rest, **_sizes(case, "Items")}
        branch["uniqueItems"] = any(case.every("uniqueItems"))
        if branch["uniqueItems"] and not prefix:
            items = self._splitter.cases(case.item(0))
            if all(item.value for item in items) and len(items) < case.least:
                return []
        return [branch]

    def _strings(self, case: Case) -> list[Branch]:
        self._splitter.check_time()
        formats = case.every("format")
        patterns = case.every("pattern") + [f"^{FORMATS[name]}$" for name in formats]
        for pattern in patterns + case.every("notPattern"):
            translated(pattern)  # It refuses what llguidance cannot match.
        if "hostname" in formats:
            case = case.having({"maxLength": _MOST_IN_HOSTNAME})
        branch = {"type": "string", "patterns": patterns, "notPatterns": case.every("notPattern")}
        branch |= {"notTexts": case.names("notTexts"), **_sizes(case, "Length")}
        # A trial takes time, and only conditions that meet are likely to leave no text.
        is_limited = case.least or case.most is not None
        conditions = [*patterns, *filter(None, [branch["notTexts"], is_limited])]
        is_doubtful = len(conditions) > 1 or branch["notPatterns"]
        return [] if is_doubtful and not self._has_text(branch) else [branch]

    def _object(self, case: Case) -> Branch:
        rules = [{"type": ["string"]}, *case.every("propertyNames")]
        keys = self._splitter.cases(rules)
        names = case.names("properties") + case.names("required")
        names += [key.value[0] for key in keys if key.value]
        properties = {}
        for name in names:
            is_allowed = len(rules) == 1 or self._splitter.cases([{"enum": [name]}, *rules])
            properties[name] = self._reference(case.member(name) if is_allowed else [False])
        patterns = case.names("patternProperties")
        others = []
        most = len(patterns) if len(patterns) <= MAX_OVERLAPPING_PATTERNS else 1
        for found in (some for count in range(most + 1) for some in combinations(patterns, count)):
            for key in (key for key in keys if not key.value):
                for pattern in patterns:
                    key = key.having({"pattern" if pattern in found else "notPattern": pattern})
                for text in self._strings(key.having({"notTexts": names})):
                    others.append(self._reference(case.other_member({*found})) | {"keys": text})
        branch = {"type": "object", "properties": properties, "required": case.names("required")}
        return branch | {"others": others, **_sizes(case, "Properties")}


def _sizes(case: Case, what: str) -> Branch:
    if case.least > _NO_LIMIT:
        raise SchemaError(f"a JSON schema's min{what} cannot be more than {_NO_LIMIT}")
    sizes = {f"min{what}": case.least} if case.least else {}
    if case.most is not None and case.most < _NO_LIMIT:
        sizes[f"max{what}"] = case.most
    return sizes


def _inhabited(definitions: dict[str, list[Branch]]) -> set[str]:
    """Returns the places of the definitions that have a value. A grammar that led into any other
    would leave the model with no token to go on with."""
    inhabited: set[str] = set()
    while True:
        known = len(inhabited)
        for place, branches in reversed(definitions.items()):
            if place not in inhabited and any(_pruned(branches, inhabited)):
                inhabited.add(place)
        if len(inhabited) == known:
            return inhabited


def _pruned(branches: list[Branch], inhabited: set[str]) -> Iterator[Branch]:
    """Yields the branches that have a value, without the children that have none."""

    def has_value(child: Schema) -> bool:
        return child["$ref"] in inhabited

    for branch in branches:
        if branch["type"] == "array":
            prefix = list(takewhile(has_value, branch["prefixItems"]))
            if prefix == branch["prefixItems"] and has_value(branch["items"]):
                yield branch
            elif branch.get("minItems", 0) <= len(prefix):
                most = min(len(prefix), branch.get("maxItems", len(prefix)))
                yield branch | {"prefixItems": prefix, "items": False, "maxItems": most}
        elif branch["type"] == "object":
            listed = {name: s for name, s in branch["properties"].items() if has_value(s)}
            others = list(filter(has_value, branch["others"]))
            has_enough = others or branch.get("minProperties", 0) <= len(listed)
            if has_enough and listed.keys() >= {*branch["required"]}:
                yield branch | {"properties": listed, "others": others}
        else:
            yield branch
