"""Splits a JSON schema into cases: the ways in which a value can satisfy all of its applicators.

`anyOf` makes a case of each alternative. `not`, `oneOf` and `if` also rule schemas out, and a case
that must fail a schema is split again, by the keyword that it fails.
"""

import json
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Any

from jmodels_cli.chat.json_schema import MAX_SECONDS, Schema, SchemaError, identity, type_of
from jmodels_cli.chat.schemas.numbers import Numbers, exact
from jmodels_cli.chat.schemas.patterns import FORMATS, matches

MAX_CASES = 4000  # The values of an enum do not count.
_LOOKAHEAD = 3  # Two schemas are told apart by required members that are this many levels down.

_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}

# It maps the names of members to their only values. None stands for the whole value.
Tags = dict[str | None, set[Hashable]]
Failing = Callable[[Schema], Schema]  # It returns a schema for the values that fail another.


@dataclass(frozen=True)
class Case:
    """Values of one type that satisfy the plain keywords of all `parts`, and no `excluded`."""

    type: str  # It is never "integer".
    value: tuple[Any, ...] = ()  # It holds the only value, if the case has been fixed to one.
    parts: tuple[dict[str, Any], ...] = ()
    excluded: tuple[tuple[Schema, str], ...] = ()  # Each has the keyword that rules it out.

    def having(self, part: dict[str, Any]) -> "Case":
        return Case(self.type, self.value, (*self.parts, part), self.excluded)

    def without(self, schemas: Sequence[Schema], keyword: str) -> "Case":
        return replace(self, excluded=(*self.excluded, *((s, keyword) for s in schemas)))

    def every(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        """Joins the parts' lists or maps under a keyword."""
        return list(dict.fromkeys(name for names in self.every(keyword) for name in names))

    @property
    def least(self) -> int:
        return max([0, *self.every(f"min{_SIZES[self.type]}")])

    @property
    def most(self) -> int | None:
        return min(self.every(f"max{_SIZES[self.type]}"), default=None)

    def member(self, name: str) -> list[Schema]:
        """Returns the schemas that a property must satisfy."""
        found = {pattern for pattern in self.names("patternProperties") if matches(pattern, name)}
        return self.other_member(found, name)

    def other_member(self, found: set[str], name: str | None = None) -> list[Schema]:
        """Returns the schemas for a property whose name matches just the patterns `found`."""
        schemas = []
        for part in self.parts:
            own = [
                s for pattern, s in part.get("patternProperties", {}).items() if pattern in found
            ]
            if name in part.get("properties", {}):
                own.append(part["properties"][name])
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def tags(self, names: list[str]) -> Tags:
        if self.value:
            return {None: {identity(*self.value)}}
        return {
            name: set(map(identity, schema["enum"]))
            for name in (names if self.type == "object" else ())
            for schema in self.member(name)
            if isinstance(schema, dict) and "enum" in schema
        }

    def item(self, index: int) -> list[Schema]:
        prefixes = ((part, part.get("prefixItems", ())) for part in self.parts)
        return [p[index] if index < len(p) else part.get("items", True) for part, p in prefixes]

    @property
    def prefix_length(self) -> int:
        return max(map(len, self.every("prefixItems")), default=0)


_EVERYTHING = (
    *map(Case, ["object", "array", "string", "number"]),
    *(Case(type_of(value), (value,)) for value in (True, False, None)),
)


class Splitter:
    def __init__(self, targets: list[Schema]) -> None:
        """`targets` are what references lead to."""
        self._targets = targets
        # A busy machine must not make a schema fail, so only this thread's own time counts.
        self._deadline = time.thread_time() + MAX_SECONDS
        self._possible: dict[tuple[int, str], bool] = {}
        self._tags: dict[int, tuple[Schema, list[tuple[str, Tags]]]] = {}  # It is by `id`.
        self._is_testing = False  # A test for overlap must err towards too many values.

    def cases(self, schemas: Sequence[Schema]) -> list[Case]:
        """Returns the cases of all the schemas together, closed, and with nothing `excluded`."""
        cases = self._split(list(_EVERYTHING), {"allOf": schemas})
        pending = [_closed(self._without_distant(case)) for case in reversed(cases)]
        done: list[Case] = []
        while pending:
            self.check_time()
            case = pending.pop()
            if not self._is_possible(case, 0) or not _has_its_format(case):
                continue
            if case.excluded:
                pending += reversed(self._subtracted(case))
                _check_count(pending + done, case.excluded[0][1])
            else:
                done.append(case)
        return done

    def _split(self, cases: list[Case], schema: Schema) -> list[Case]:
        self.check_time()
        if isinstance(schema, bool) or not cases:
            return cases if schema else []
        if "type" in schema:
            types = {name.replace("integer", "number") for name in schema["type"]}
            cases = [case for case in cases if case.type in types]
        if not self._is_testing and schema.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
            rest = {key: v for key, v in schema.items() if not key.startswith("unevaluated")}
            return [
                _with_unevaluated(found, found.parts[len(case.parts) :], schema)
                for case in cases
                for found in self._split([case], rest)
            ]
        if "properties" not in schema:
            cases = [case.having(schema) for case in cases]
        for keyword, value in schema.items():
            if keyword == "properties":  # Properties are ordered by where they stand.
                cases = [case.having(schema) for case in cases]
            elif keyword == "$ref":
                cases = self._split(cases, self._targets[value])
            elif keyword == "allOf":
                for part in value:
                    cases = self._split(cases, part)
            elif keyword == "enum":
                cases = _fixed(cases, value)
            elif keyword == "not":
                cases = [case.without([value], schema.get("because", "not")) for case in cases]
            elif keyword in ("anyOf", "oneOf", "if"):
                cases = self._chosen(cases, keyword, schema)
                _check_count(cases, keyword)
        return cases

    def _chosen(self, cases: list[Case], keyword: str, schema: dict[str, Any]) -> list[Case]:
        value = schema[keyword]
        if keyword == "if":
            met = self._split(self._split(cases, value), schema.get("then", True))
            unmet = [case.without([value], "if") for case in cases]
            found = met + self._split(unmet, schema.get("else", True))
        else:
            found = []
            may_overlap = keyword == "oneOf" and not _are_distinct_constants(value)
            for index, alternative in enumerate(value):
                rivals = value[:index] + value[index + 1 :] if may_overlap else []
                found += [case.without(rivals, keyword) for case in self._split(cases, alternative)]
        # Conditions on one member, as on a tag, would otherwise double the cases with each `if`.
        depth = 1 if keyword == "if" and not self._is_testing else 0
        return [case for case in found if self._is_possible(case, depth)]

    def _is_possible(self, case: Case, depth: int) -> bool:
        """Says no only for a case that surely has no value. It looks `depth` levels down."""
        if case.type == "number":
            numbers = Numbers.of(case.parts)
            return case.value[0] in numbers if case.value else not numbers.is_empty
        if case.type not in _SIZES:
            return True
        if case.type == "string" and case.value:
            self.check_time()
            return _allows_text(case, *case.value)
        required = case.names("required") if case.type == "object" else []
        if case.most is not None and case.most < max(case.least, len(required)):
            return False
        children = [case.member(name) for name in required]
        if case.type == "array":
            children = [case.item(at) for at in range(min(case.least, case.prefix_length + 1))]
        if any(schema is False for schemas in children for schema in schemas):
            return False
        return not depth or all(self._have_a_value(schemas, depth - 1) for schemas in children)

    def _have_a_value(self, schemas: list[Schema], depth: int) -> bool:
        schemas = [schema for schema in schemas if schema is not True]
        if (key := (depth, json.dumps(schemas))) not in self._possible:
            self._possible[key] = self._overlap(list(_EVERYTHING), {"allOf": schemas}, depth)
        return self._possible[key]

    def _overlap(self, cases: list[Case], schema: Schema, depth: int) -> bool:
        return any(self._is_possible(case, depth) for case in self._loosely_split(cases, schema))

    def _loosely_split(self, cases: list[Case], schema: Schema) -> list[Case]:
        was_testing = self._is_testing
        self._is_testing = True
        found = self._split(cases, schema)
        self._is_testing = was_testing
        return found

    def _without_distant(self, case: Case) -> Case:
        """Forgets the excluded schemas that a type or a tag tells from the case. This is much
        quicker than subtracting them, and a `oneOf` may have hundreds."""
        own = case.tags(case.names("required")) if case.excluded else {}

        def is_near(schema: Schema) -> bool:
            if id(schema) not in self._tags:
                rivals = self._loosely_split(list(_EVERYTHING), schema)
                self._tags[id(schema)] = (
                    schema,
                    [(r.type, r.tags(r.names("properties"))) for r in rivals],
                )
            return any(
                kind == case.type and all(own[name] & tags[name] for name in own if name in tags)
                for kind, tags in self._tags[id(schema)][1]
            )

        self.check_time()
        return replace(case, excluded=tuple(each for each in case.excluded if is_near(each[0])))

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise SchemaError(f"a JSON schema takes more than {MAX_SECONDS} seconds to compile")

    def _subtracted(self, case: Case) -> list[Case]:
        """Returns the cases in which the first of the excluded schemas fails."""
        schema, cause = case.excluded[0]
        case = replace(case, excluded=case.excluded[1:])
        if not self._overlap([case], schema, _LOOKAHEAD):
            return [case]
        if schema is True:
            return []
        failures = [f for key in schema for f in self._failures(case, schema, key, cause)]
        cases = (found for failure in failures for found in self._split([case], failure))
        return [found for found in cases if self._is_possible(found, 1)]

    def _failures(self, case: Case, schema: Schema, key: str, cause: str) -> Iterator[Schema]:
        """Yields a schema for each way in which a value of the case can fail one keyword."""

        def failing(part: Schema) -> Schema:
            return not part if isinstance(part, bool) else {"not": part, "because": cause}

        value = schema[key]
        if key == "$ref":
            yield failing(self._targets[value])
        elif key == "not":
            yield value
        elif key == "allOf":
            yield from map(failing, value)
        elif key in ("anyOf", "oneOf"):
            yield {"allOf": list(map(failing, value))}
            if key == "oneOf":
                yield from ({"allOf": pair} for pair in combinations(value, 2))
        elif key == "if":
            yield {"allOf": [value, failing(schema.get("then", True))]}
            yield {"allOf": [failing(value), failing(schema.get("else", True))]}
        elif case.value and case.type not in ("object", "array"):
            return  # The value overlaps the schema, so it satisfies each plain keyword.
        elif key == f"min{_SIZES.get(case.type)}":
            yield {f"max{key[3:]}": value - 1}
        elif key == f"max{_SIZES.get(case.type)}":
            yield {f"min{key[3:]}": value + 1}
        elif key == "enum" and case.type in ("object", "array"):
            same = [_structure(each) for each in value if type_of(each) == case.type]
            yield {"allOf": list(map(failing, same))}
        else:
            kinds = {"number": _number_failures, "string": _string_failures}
            kinds |= {"array": _array_failures, "object": _object_failures}
            if (failures := kinds[case.type](case, schema, key, failing)) is None:
                raise SchemaError(
                    f"a JSON schema's {cause} cannot be enforced, since it must rule out "
                    f"{case.type}s by their {key}"
                    + ("; anyOf has no such limit" if cause == "oneOf" else "")
                )
            yield from failures


# Each of these four returns None for a keyword whose failure no grammar can demand.


def _number_failures(case: Case, schema: Schema, key: str, failing: Failing) -> list[Schema] | None:
    value = schema[key]
    step = Numbers.of(case.parts).step
    if key in _OPPOSITE_BOUNDS:
        return [{_OPPOSITE_BOUNDS[key]: value}]
    if key == "enum":
        points = sorted({each for each in value if type_of(each) in ("number", "integer")})
        gaps = [{"exclusiveMinimum": a, "exclusiveMaximum": b} for a, b in pairwise(points)]
        return [{"exclusiveMaximum": points[0]}, *gaps, {"exclusiveMinimum": points[-1]}]
    if key == "multipleOf" or (key == "type" and "number" not in value):
        return [] if step and step % (1 if key == "type" else exact(value)) == 0 else None
    return []


def _string_failures(case: Case, schema: Schema, key: str, failing: Failing) -> list[Schema] | None:
    value = schema[key]
    if key in ("pattern", "format") and value in case.every(key):
        return []
    if key == "enum":
        return [{"notTexts": [each for each in value if isinstance(each, str)]}]
    if key == "pattern":
        return [{"notPattern": value}]
    return None if key == "format" else []


def _array_failures(case: Case, schema: Schema, key: str, failing: Failing) -> list[Schema] | None:
    def at(index: int, item: Schema) -> Schema:
        return {"minItems": index + 1, "prefixItems": [True] * index + [failing(item)]}

    value = schema[key]
    start = len(schema.get("prefixItems", ()))
    if key == "prefixItems":
        return [at(index, item) for index, item in enumerate(value)]
    if key == "items" and value not in (True, {}):
        if value is False:
            return [{"minItems": start + 1}]
        is_short = case.most is not None and case.most <= start + 32
        return [at(index, value) for index in range(start, case.most or 0)] if is_short else None
    if key == "uniqueItems":
        return [] if not value or any(case.every(key)) else None
    return None if key in ("contains", "unevaluatedItems") else []


def _object_failures(case: Case, schema: Schema, key: str, failing: Failing) -> list[Schema] | None:
    def at(name: str, members: list[Schema]) -> Schema:
        return {"required": [name], "properties": {name: failing({"allOf": members})}}

    value = schema[key]
    if key == "required":
        return [{"properties": {name: False}} for name in value]
    if key == "properties":
        return [at(name, [member]) for name, member in value.items()]
    if key in ("additionalProperties", "patternProperties") and value not in (True, {}):
        if case.every("patternProperties") or False not in case.every("additionalProperties"):
            return None
        rival = Case("object", parts=(schema,))
        return [at(name, rival.member(name)) for name in case.names("properties")]
    return None if key in ("propertyNames", "unevaluatedProperties") else []


def _check_count(cases: list[Case], keyword: str) -> None:
    if len(cases) > MAX_CASES and sum(not case.value for case in cases) > MAX_CASES:
        raise SchemaError(f"a JSON schema's {keyword} makes more than {MAX_CASES} alternatives")


def _are_distinct_constants(schemas: list[Schema]) -> bool:
    if not all(isinstance(schema, dict) and "enum" in schema for schema in schemas):
        return False
    values = [identity(value) for schema in schemas for value in schema["enum"]]
    return len(set(values)) == len(values)


def _fixed(cases: list[Case], values: list[Any]) -> list[Case]:
    distinct = {identity(value): value for value in values}
    found = [case for case in cases if case.value and identity(*case.value) in distinct]
    for case in (case for case in cases if not case.value):
        for value in distinct.values():
            if type_of(value).replace("integer", "number") == case.type:
                found.append(Case(case.type, (value,), case.parts, case.excluded))
    return found


def _structure(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """Returns a schema that allows just one object or array, member by member."""
    if isinstance(value, list):
        items = [{"enum": [item]} for item in value]
        return {"prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    members = {name: {"enum": [member]} for name, member in value.items()}
    return {"properties": members, "required": [*value], "additionalProperties": False}


def _closed(case: Case) -> Case:
    """An object with `properties` gets only those that some part names, unless one says more."""
    if case.value and case.type in ("object", "array"):
        return case.having(_structure(*case.value))
    if case.type != "object" or not case.every("properties") or case.every("additionalProperties"):
        return case
    names = dict.fromkeys(case.names("properties") + case.names("required"), True)
    if case.least > len(names) and not case.every("patternProperties"):
        return case
    return case.having(_remainder(case, False) | {"properties": names})


def _remainder(case: Case, schema: Schema) -> dict[str, Any]:
    """Returns a part that applies a schema to the properties that the case does not describe."""
    part = {"properties": dict.fromkeys(case.names("properties"), True)}
    if patterns := case.names("patternProperties"):
        part["patternProperties"] = dict.fromkeys(patterns, True)
    return part | {"additionalProperties": schema}


def _with_unevaluated(case: Case, parts: tuple[dict[str, Any], ...], schema: Schema) -> Case:
    own = Case(case.type, parts=parts)
    if "unevaluatedProperties" in schema and not own.every("additionalProperties"):
        case = case.having(_remainder(own, schema["unevaluatedProperties"]))
    if "unevaluatedItems" in schema and not own.every("items"):
        prefix = [True] * own.prefix_length
        case = case.having({"prefixItems": prefix, "items": schema["unevaluatedItems"]})
    return case


def _allows_text(case: Case, text: str) -> bool:
    return (
        case.least <= len(text) <= (len(text) if case.most is None else case.most)
        and all(text not in texts for texts in case.every("notTexts"))
        and all(matches(pattern, text) for pattern in case.every("pattern"))
        and not any(matches(pattern, text) for pattern in case.every("notPattern"))
    )


def _has_its_format(case: Case) -> bool:
    if case.type != "string" or not case.value:
        return True
    return all(matches(f"^{FORMATS[name]}$", *case.value) for name in case.every("format"))
