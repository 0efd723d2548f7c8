"""Writes grammars in llguidance's Lark notation, for schemas in the normal form.

Values are written as JSON, or as a form of call has them: with strings that have no escapes, or
objects whose keys have no quotes.
"""

import json
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache
from typing import Any

from jmodels_cli.chat.json_schema import Schema, SchemaError, branches
from jmodels_cli.chat.schemas.numbers import ANY_NUMBER
from jmodels_cli.chat.schemas.patterns import any_character, at_least, translated

# JSON stays on one line, since a weak model can go on with free white space for ever.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.*)/"
MAX_RULES = 50_000
_BARE_KEY = "/[a-zA-Z0-9_.-]+/"
# A string with no quotes is read as another type that its schema allows, if it looks like one.
_LOOKS = {
    "object": r"\{(?s:.*)",
    "array": r"[\[(](?s:.*)",
    **dict.fromkeys(["number", "integer"], r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"),
    "boolean": "[tT]rue|[fF]alse",
    "null": "null|None",
}

Branch = dict[str, Any]
Value = Callable[[Schema], str]


class Probe(IntEnum):
    """Tokens that follow the 256 bytes. A grammar with probes allows one to show a place."""

    OPENED = 256  # An array or object has just begun.
    CLOSED = 257
    START = 258  # An item or key may begin here that must differ from those before it.
    END = 259


def literal(text: str) -> str:
    return _as_json(text) if text else ""


def _as_json(value: object) -> str:
    """DEL is escaped like the other control characters. Lark's strings take it in no other way."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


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

    def __init__(self, forces_tokens: bool = True, has_probes: bool = False) -> None:
        """With `forces_tokens`, text that must come next is allowed only in its usual tokens."""
        self._options = json.dumps({"no_forcing": not forces_tokens})
        self._has_probes = has_probes
        self._names: dict[tuple[str, str], str] = {}
        self._bodies: list[tuple[str, Callable[[], str]]] = []
        self.forbids_repeats = False  # No grammar can enforce that. `text` finds it out.

    def text(self, start: str) -> str:
        # Writing a body adds the rules that it uses to the list.
        rules = [f"{name}: {body()}" for name, body in self._bodies]
        return "\n".join([f"%llguidance {self._options}", f"start: {start}", *rules])

    def rule(self, body: str) -> str:
        return self._define("r", body, lambda: body)

    def terminal(self, body: str) -> str:
        return self._define("T", body, lambda: body)

    def json(self, schema: Schema, root: Schema = None) -> str:
        """Matches JSON for a schema. `root` is the one that it is part of, if it is not whole."""
        return self._value(schema, schema if root is None else root, "")

    def unquoted_keys(self, schema: Schema, root: Schema, quote: str) -> str:
        """Matches a value with sorted, bare keys, and `quote` around its strings."""
        return self._value(schema, root, quote)

    def raw_string(self, schema: Branch, closer: str, forbidden: str) -> str:
        """Matches a string with no quotes or escapes, and then `closer`."""
        if "const" in schema:
            conditions = [literal(schema["const"]) or '""']
        else:
            conditions = [text_without(forbidden), *_conditions(schema, is_json=False)]
        conditions += [rf"~/\s*({_LOOKS[name]})\s*/" for name in schema.get("besides", ())]
        return self.terminal(f"({' & '.join(conditions)}) {literal(closer)}")

    def members(
        self,
        schema: Branch,
        around: tuple[str, str],
        separator: str,
        value: Value,
        is_sorted: bool = False,
    ) -> str:
        """Matches an object's members, with each key written between the two texts `around`."""
        if _counts_other_keys(schema):
            raise SchemaError("minProperties cannot be enforced in this model's tool calls")
        before, after = around
        names = list(schema["properties"])
        listed = {
            name: f"{literal(before + name + after)} {value(schema['properties'][name])}"
            for name in (sorted(names, key=str.lower) if is_sorted else names)
        }
        others = []
        for other in schema["others"]:
            key = " & ".join([_BARE_KEY, *_conditions(other["keys"], is_json=False)])
            key = self.terminal(f"{literal(before)} ({key}) {literal(after)}")
            others.append(f"{key} {value({'$ref': other['$ref']})}")
        return self._sequence(schema, listed, others, literal(separator))

    def _value(self, schema: Schema, root: Schema, quote: str) -> str:
        """`quote` is the mark around strings, and is empty for JSON."""

        def inner(part: Schema) -> str:
            return self._value(part, root, quote)

        def body() -> str:
            options = []
            constants = []
            for branch in branches(schema, root):
                if "const" not in branch:
                    options.append(self._option(branch, inner, quote))
                elif quote and branch["type"] == "string":
                    options.append(f"{literal(quote)} {literal(branch['const'] + quote)}")
                else:
                    constants.append(literal(_as_json(branch["const"])))
            if constants:  # As one terminal, thousands of them cost the parser no more than one.
                options.append(self.terminal(either(constants)))
            return either(options)

        return self._define("v", f"{id(root)} {quote} {json.dumps(schema)}", body)

    def _option(self, branch: Branch, inner: Value, quote: str) -> str:
        if branch["type"] == "string" and quote:
            return f"{literal(quote)} {self.raw_string(branch | {'besides': ()}, quote, quote)}"
        if branch["type"] == "string":
            return self._string(branch)
        if branch["type"] == "array":
            return self._enclosed("[", self._items(branch, inner, "," if quote else ", "), "]")
        if branch["type"] != "object":
            return self._number(branch)
        if quote:
            members = self.members(branch, ("", ":"), ",", inner, is_sorted=True)
            return self._enclosed("{", members, "}")
        listed = {
            name: f'{literal(_as_json(name))} ": " {inner(member)}'
            for name, member in branch["properties"].items()
        }
        others = []
        for other in branch.get("others", ()):
            key = self._string(other["keys"])
            key = self._distinct(key) if _counts_other_keys(branch) else key
            others.append(f'{key} ": " {inner({"$ref": other["$ref"]})}')
        return self._enclosed("{", self._sequence(branch, listed, others, '", "'), "}")

    def _string(self, branch: Branch) -> str:
        conditions = " & ".join(_conditions(branch, is_json=True))
        return self.terminal(rf'"\"" ({conditions}) "\""')

    def _number(self, branch: Branch) -> str:
        if "multipleOf" in branch:
            return self.rule(f"%json {json.dumps(branch | {'x-guidance': JSON_LAYOUT})}")
        if "range" not in branch:
            return self.terminal(f"/{ANY_NUMBER}/")
        low, high = branch["range"]
        places = branch["places"]
        ending = branch.get("ending")
        options = [_magnitudes(max(low, 0), high, places, ending)] if high >= 0 else []
        if low < 0:
            options.append(f'"-" {_magnitudes(max(-high, 1), -low, places, ending)}')
        return self.terminal(either(options))

    def _sequence(
        self, schema: Branch, listed: dict[str, str], others: list[str], comma: str
    ) -> str:
        """Matches some of the listed members in their order, and then any of the others."""
        members = list(listed.values())
        is_required = [name in schema["required"] for name in listed]

        @cache
        def some(start: int, end: int, least: int, most: int | None) -> str | None:
            """Matches at least one member of a span, if the counts can be met. The others have the
            last index. Spans are halved, since a chain of rules overflows llguidance's stack."""
            needed = sum(is_required[start:end])
            least = max(least, needed, 1)
            if most is not None and most < least:
                return None
            if end <= len(members):
                if least > end - start:
                    return None
                if end - start == 1:
                    return members[start]
                if most is not None and most >= end - start:
                    most = None
            elif start == len(members):
                other = self.rule(either(others))
                return self.rule(_repeated(other, comma, least, most, is_first=True))
            middle = (start + end) // 2
            options = []
            if not any(is_required[start:middle]):
                options.append(some(middle, end, least, most))
            # With no upper limit, the counts from `top` on all leave the second half free.
            top = max(1, least - sum(is_required[middle:end])) if most is None else most
            if most is None and least == needed:
                top = 1
            for count in range(1, min(top, middle - start) + 1):
                is_open = most is None and count == top
                if not (first := some(start, middle, count, None if is_open else count)):
                    continue
                lacking = 0 if is_open else least - count
                second = some(middle, end, lacking, None if most is None else most - count)
                may_end = lacking <= 0 and not any(is_required[middle:end])
                if second:
                    options.append(f"{first} {_group(f'{comma} {second}', is_optional=may_end)}")
                elif may_end:
                    options.append(first)
            return self.rule(either(filter(None, options))) if any(options) else None

        least = schema.get("minProperties", 0)
        size = len(members) + 1 if others else len(members)
        found = some(0, size, least, schema.get("maxProperties")) if size else None
        return _group(found, is_optional=not least and not any(is_required)) if found else ""

    def _items(self, schema: Branch, value: Value, separator: str) -> str:
        def item(part: Schema) -> str:
            return self._distinct(value(part)) if schema["uniqueItems"] else value(part)

        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        prefix = schema["prefixItems"][:most]
        comma = literal(separator)
        rest = ""
        if schema["items"]:
            left = None if most is None else most - len(prefix)
            rest = _repeated(item(schema["items"]), comma, least - len(prefix), left, not prefix)
        for index, part in reversed(list(enumerate(prefix))):
            lead = comma if index else ""
            rest = self.rule(_group(f"{lead} {item(part)} {rest}", is_optional=index >= least))
        return rest

    def _enclosed(self, opener: str, contents: str, closer: str) -> str:
        opened = self._probe(Probe.OPENED)
        closed = self._probe(Probe.CLOSED)
        return f"{literal(opener)} {opened} {contents} {literal(closer)} {closed}"

    def _distinct(self, item: str) -> str:
        self.forbids_repeats = True
        return self.rule(f"{self._probe(Probe.START)} {item} {self._probe(Probe.END)}")

    def _probe(self, probe: Probe) -> str:
        return f"<[{probe.value}]>?" if self._has_probes else ""

    def _define(self, kind: str, key: str, body: Callable[[], str]) -> str:
        """A rule has its name before its body, because a schema may refer to itself."""
        if (kind, key) not in self._names:
            if len(self._names) == MAX_RULES:
                raise SchemaError("a JSON schema is too large")
            self._names[kind, key] = f"{kind}{len(self._names)}"
            self._bodies.append((self._names[kind, key], body))
        return self._names[kind, key]


def _counts_other_keys(branch: Branch) -> bool:
    """Says whether a key that is written twice could leave an object with too few."""
    return (
        bool(branch.get("others")) and branch.get("minProperties", 0) > len(branch["required"]) + 1
    )


def _group(rule: str, is_optional: bool) -> str:
    return f"({rule})?" if is_optional else f"({rule})"


def _repeated(item: str, comma: str, least: int, most: int | None, is_first: bool) -> str:
    """Matches items that each have a comma before them, but for the very first."""
    if most == 0:
        return ""
    if is_first:
        left = None if most is None else most - 1
        rest = _repeated(item, comma, least - 1, left, is_first=False)
        return _group(f"{item} {rest}", is_optional=least <= 0)
    return f"({comma} {item}){_count(max(least, 0), most)}"


def _count(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _conditions(branch: Branch, is_json: bool) -> list[str]:
    """Returns expressions that the text of a string must all match."""
    length = _count(branch.get("minLength", 0), branch.get("maxLength"))
    conditions = [f"/{translated(pattern, is_json)}/" for pattern in branch["patterns"]]
    if not conditions or length != _count(0, None):
        conditions.append(f"/{any_character(is_json)}{length}/")
    conditions += [f"~/{translated(pattern, is_json)}/" for pattern in branch["notPatterns"]]
    if texts := branch["notTexts"]:
        spelled = (_as_json(t)[1:-1] if is_json else t for t in texts)
        conditions.append("~" + either(literal(text) or '""' for text in spelled))
    return conditions


def _magnitudes(low: int, high: int, places: int, ending: str | None) -> str:
    """Matches the unsigned numbers in a range, with up to `places` decimal places if any."""
    width = len(str(high // 10**places))
    fraction = rf"\.[0-9]{{1,{places}}}" if places else ""
    conditions = [f"/(0|[1-9][0-9]{{0,{width - 1}}}){fraction}/"]
    if ending:
        conditions.append(f"/{ending}/")
    if low:
        conditions.append(f"/{at_least(low, places)}/")
    if high + 1 < 10 ** (width + places):
        conditions.append(f"~/{at_least(high + 1, places)}/")
    return f"({' & '.join(conditions)})"
