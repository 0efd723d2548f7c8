"""Writes grammars in llguidance's Lark notation.

llguidance compiles a JSON schema only for values that are written as JSON. Several forms of call
write strings without quotes, or objects without quoted keys, and the rules for those are made here.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from jmodels_cli.chat.json_schema import BUILT_IN_FORMATS, Schema, SchemaError, branches, moved

# JSON stays on one line, since a weak model can go on with free white space for ever.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.*)/"
MAX_RULES = 20_000
_ONLY_IN_JSON = {
    *("contains", "dependentRequired", "dependentSchemas", "if", "not", "uniqueItems"),
    *("maxProperties", "minProperties", "patternProperties", "propertyNames"),
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(options: Iterable[str]) -> str:
    if not (distinct := list(dict.fromkeys(options))):
        raise SchemaError("a JSON schema allows no value at all")
    return f"({' | '.join(distinct)})"


def text_without(*marks: str) -> str:
    return f"({ANY_TEXT} & ~({ANY_TEXT} {either(map(literal, marks))} {ANY_TEXT}))"


class Grammar:
    """Collects rules. Each method returns an expression that other rules can use.

    llguidance's lexer is greedy and never backs up, so free text must be in one terminal with the
    mark that ends it.
    """

    def __init__(self, forces_tokens: bool = True) -> None:
        """With `forces_tokens`, text that must come next is allowed only in its usual tokens."""
        self._options = json.dumps({"no_forcing": not forces_tokens})
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def text(self, start: str) -> str:
        return "\n".join([f"%llguidance {self._options}", f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self._define("r", body, lambda: body)

    def terminal(self, body: str) -> str:
        return self._define("T", body, lambda: body)

    def json(self, schema: Schema, root: Schema = None) -> str:
        """Matches JSON for a schema. `root` is the one that it is part of, if it is not whole."""
        if root is not None and '"$ref"' in json.dumps(schema):
            schema = moved(schema, "#/$defs/r") | {"$defs": {"r": moved(root, "#/$defs/r")}}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_LAYOUT})}")

    def raw_string(self, schema: dict[str, Any], closer: str, forbidden: str) -> str:
        """Matches a string with no quotes or escapes, and then `closer`."""
        if "const" in schema:
            return literal(schema["const"] + closer)
        conditions = [text_without(forbidden)]
        if schema.keys() & {"minLength", "maxLength"}:
            conditions.append(f"/(?s:.){_count(schema, 'minLength', 'maxLength')}/")
        if "format" in schema:
            conditions.append(_regex(f"^{BUILT_IN_FORMATS[schema['format']]}$"))
        if "pattern" in schema:
            conditions.append(_regex(schema["pattern"]))
        return self.terminal(f"({' & '.join(conditions)}) {literal(closer)}")

    def members(
        self,
        schema: dict[str, Any],
        around: tuple[str, str],
        separator: str,
        value: Callable[[Schema], str],
        is_sorted: bool = False,
    ) -> str:
        """Matches an object's members, with each key written between the two texts `around`."""
        if unknown := schema.keys() & _ONLY_IN_JSON:
            raise SchemaError(f"{min(unknown)} cannot be enforced in this model's tool calls")
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        listed = dict.fromkeys(required, others) | schema.get("properties", {})
        (before, after), comma = around, literal(separator)
        if not listed and others is not False:
            key = self.terminal(f"{literal(before)} /[a-zA-Z_][a-zA-Z0-9_]*/ {literal(after)}")
            member = self.rule(f"{key} {value(others)}")
            return f"({member} ({comma} {member})*)?"
        order = list(dict.fromkeys([*schema.get("properties", {}), *required]))
        # Going backwards, `rest` matches the members that follow one, and `first` the same members
        # if none has come before them.
        first = rest = ""
        for name in reversed(sorted(order, key=str.lower) if is_sorted else order):
            member = f"{literal(before + name + after)} {value(listed[name])}"
            if name in required:
                first, rest = f"{member} {rest}", f"{comma} {member} {rest}"
            else:
                first = f"{member} {rest} | {first}" if first else f"({member} {rest})?"
                rest = f"({comma} {member})? {rest}"
            first, rest = self.rule(first), self.rule(rest)
        return first

    def gemma_value(self, schema: Schema, root: Schema, quote: str) -> str:
        """Matches a value in Gemma's notation, whose template sorts the keys."""

        def inner(part: Schema) -> str:
            return self.gemma_value(part, root, quote)

        def option(branch: dict[str, Any]) -> str:
            if branch["type"] == "string":
                return f"{literal(quote)} {self.raw_string(branch, quote, quote)}"
            if isinstance(value := branch.get("const"), dict):
                members = {key: {"const": item} for key, item in value.items()}
                branch |= {
                    "properties": members,
                    "required": [*value],
                    "additionalProperties": False,
                }
            elif isinstance(value, list):
                branch |= {"prefixItems": [{"const": item} for item in value], "items": False}
                branch["minItems"] = len(value)
            if branch["type"] == "object":
                return f'"{{" {self.members(branch, ("", ":"), ",", inner, is_sorted=True)} "}}"'
            if branch["type"] == "array":
                return f'"[" {self._items(branch, inner)} "]"'
            return self.json(branch, root)

        # The rule has its name before its body, because a schema may refer to itself.
        key = f"{id(root)} {json.dumps(schema)}"
        return self._define("v", key, lambda: either(map(option, branches(schema, root))))

    def _items(self, schema: dict[str, Any], value: Callable[[Schema], str]) -> str:
        if unknown := schema.keys() & _ONLY_IN_JSON:
            raise SchemaError(f"{min(unknown)} cannot be enforced in this model's tool calls")
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        others, first = schema.get("items", True), schema.get("prefixItems")
        if others is False:
            most = min(len(first or ()), len(first or ()) if most is None else most)
        first, rest = (first or [others])[:most], ""
        if most is None or most > len(first):
            beyond = {"least": max(0, least - len(first))}
            beyond |= {} if most is None else {"most": most - len(first)}
            rest = f'("," {value(others)}){_count(beyond, "least", "most")}'
        for index, item in reversed(list(enumerate(first))):
            comma = literal("," * bool(index))
            rest = self.rule(f"({comma} {value(item)} {rest})" + "?" * (index >= least))
        return rest

    def _define(self, kind: str, key: str, body: Callable[[], str]) -> str:
        if (kind, key) not in self._names:
            if len(self._names) == MAX_RULES:
                raise SchemaError("a JSON schema is too large")
            self._names[kind, key] = name = f"{kind}{len(self._names)}"
            self._lines.append(f"{name}: {body()}")
        return self._names[kind, key]


def _count(schema: dict[str, Any], least: str, most: str) -> str:
    return f"{{{int(schema.get(least, 0))},{int(schema[most]) if most in schema else ''}}}"


def _regex(pattern: str) -> str:
    """A schema's pattern matches anywhere unless it is anchored, and a terminal has no anchors."""
    from llguidance import regex_to_lark

    pieces = re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL)
    core = regex_to_lark("".join(piece for piece in pieces if piece not in ("^", "$")), "dw")
    before, after = ("" if anchor in pieces else "(?s:.*)" for anchor in "^$")
    return f"/{before}({core}){after}/"
