"""Reads tool calls as they arrive, in the notations that several forms share, and writes their
arguments as JSON. A call is whole only once it is certain that none of its arguments is missing."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from jmodels_cli.chat.json_schema import (
    TYPES,
    Schema,
    SchemaError,
    branches,
    has_type,
    types_allowed,
)
from jmodels_cli.chat.scanner import (
    MalformedError,
    Parsing,
    Scanner,
    Values,
    discard,
    escaped,
    parsed,
)

# A "call" part holds the call's id, and "arguments" parts hold pieces of their JSON.
Part = tuple[Literal["reasoning", "text", "call", "arguments"], str]

_TAG_VALUE = re.compile(r"[^<>\n]*")
_KEY = re.compile(r"""[\w"'.-]*""")
_CALL_KEYS = {"name", "arguments", "id", "type"}
FUNCTION_TAG = "<function="


@dataclass(frozen=True)
class Tags:
    """A notation in which each argument stands between tags, and strings have no quotes."""

    call: str  # It begins a call.
    key: str
    after_key: tuple[str, ...]
    value_end: str
    call_end: str
    quote: str = ""  # It closes a name or a key.
    has_lines: bool = False  # A value has lines of its own.
    has_python_words: bool = False  # The template writes True, False and None.


# These are Qwen3.5's. Models of other families fall into them too.
FUNCTION_TAGS = Tags(
    FUNCTION_TAG,
    key="<parameter=",
    after_key=(">",),
    value_end="</parameter>",
    call_end="</function>",
    has_lines=True,
    has_python_words=True,
)


@dataclass
class Call:
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class TooManyCallsError(Exception):
    """A call has begun after the last one that is allowed."""


class Calls:
    """Takes the calls that a form reads from a scanner, and adds their parts to a list."""

    def __init__(
        self, scanner: Scanner, parts: list[Part], schemas: Mapping[str, Schema], salt: str
    ) -> None:
        self.scanner = scanner
        self._parts = parts
        self.schemas = schemas
        self._salt = salt
        self.begun: list[Call] = []
        self.most: int | None = None
        self.settled = 0  # The text up to here is accounted for, whatever follows.

    def whole(self) -> list[Call]:
        return [call for call in self.begun if call.is_whole]

    def begin(self, name: str) -> None:
        if not name:
            raise MalformedError
        if len(self.whole()) == self.most:
            raise TooManyCallsError
        before = self._salt + self.scanner.text[: self.scanner.at]
        # Surrogates in the text stand for control tokens.
        digest = hashlib.sha256(before.encode(errors="surrogatepass"))
        self.begun.append(Call(f"call_{digest.hexdigest()[:24]}", name))
        self._parts.append(("call", self.begun[-1].id))

    def write(self, piece: str) -> None:
        if piece:
            self.begun[-1].pieces.append(piece)
            self._parts.append(("arguments", piece))

    def write_key(self, key: str) -> set[str]:
        """Begins an argument, and returns the types that the tool allows for it."""
        lead = ", " if self.begun[-1].pieces else "{"
        self.write(f'{lead}"{escaped(key)}": ')
        schemas = [part.get("properties", {}).get(key) for part in self._objects()]
        known = [schema for schema in schemas if schema is not None]
        known = known or [part.get("additionalProperties") or True for part in self._objects()]
        return types_allowed({"anyOf": known or [True]}, self.schemas.get(self.begun[-1].name))

    def declares(self, key: str) -> bool:
        return any(key in part.get("properties", {}) for part in self._objects())

    def end(self) -> None:
        self.write("}" if self.begun[-1].pieces else "{}")
        self.begun[-1].is_whole = True
        self.settled = self.scanner.at

    def give_up(self) -> None:
        """Goes back to the end of the last whole call. A call that nobody has seen is forgotten."""
        self.scanner.at = self.settled
        if self.begun and not self.begun[-1].is_whole:
            with suppress(ValueError):
                del self._parts[self._parts.index(("call", self.begun[-1].id)) :]
                self.begun.pop()

    def _objects(self) -> list[dict[str, Any]]:
        with suppress(SchemaError):
            root = self.schemas.get(self.begun[-1].name, True)
            found = (part for part in branches(root, root) if part["type"] == "object")
            return [part for part in found if isinstance(part.get("properties", {}), Mapping)]
        return []


def read_json_call(calls: Calls, is_bare: bool = False, alias: str = "parameters") -> Parsing[None]:
    """Bare JSON may just as well be an answer, so it must name a tool and give arguments. Those
    may have the key `alias`."""
    scanner = calls.scanner
    values = Values(scanner)
    yield from scanner.expect("{")
    name = ""
    keys: list[str] = []
    early_arguments_at = None
    has_begun = False
    while (yield from values.has_item("}", is_first=not keys)):
        key = yield from values.key()
        keys.append("arguments" if key == alias else key)
        if keys[-1] == "name" and not has_begun:
            name = yield from values.text()
            if is_bare and name not in calls.schemas:
                raise MalformedError
        elif keys[-1] != "arguments":
            yield from values.value(discard)
        elif keys.count("arguments") > 1:
            raise MalformedError
        elif not name:
            early_arguments_at = scanner.at
            yield from values.value(discard)
        else:
            yield from scanner.expect("{")
            calls.begin(name)
            has_begun = True
            yield from _read_members(calls, values)
            if (yield from _lacks_last_brace(scanner)):
                break
    if early_arguments_at is not None:
        end = scanner.at
        scanner.at = early_arguments_at
        yield from scanner.expect("{")
        calls.begin(name)
        yield from _read_members(calls, values)
        scanner.at = end
    elif not has_begun:
        if is_bare or name not in calls.schemas:
            raise MalformedError
        calls.begin(name)
    # The tool would run without an argument that stands beside the object of arguments.
    strays = set(keys) - _CALL_KEYS
    if any(calls.declares(key) or "arguments" not in keys for key in strays):
        raise MalformedError
    yield from end_call(calls)


def _lacks_last_brace(scanner: Scanner) -> Parsing[bool]:
    """Models often go from the arguments straight to a closing mark, or to the end."""
    yield from scanner.skip_spaces()
    return bool((yield from scanner.sees("<", "]"))) or scanner.at == len(scanner.text)


def read_arguments(calls: Calls, values: Values) -> Parsing[None]:
    """Reads the object that ends a call, from just after its opening brace."""
    yield from _read_members(calls, values)
    yield from end_call(calls)


def _read_members(calls: Calls, values: Values) -> Parsing[None]:
    while (yield from values.has_item("}", is_first=not calls.begun[-1].pieces)):
        yield from read_argument(calls, values, (yield from values.key()))


def end_call(calls: Calls) -> Parsing[None]:
    """If another argument follows a call, its bracket was closed too early, and it is broken."""
    scanner = calls.scanner
    end = scanner.at
    if (yield from scanner.take_spaced(",")):
        yield from scanner.skip_spaces()
        if (yield from scanner.run(_KEY)) and (yield from scanner.take_spaced(":", "=")):
            raise MalformedError
    scanner.at = end
    calls.end()


def read_argument(calls: Calls, values: Values, key: str) -> Parsing[None]:
    """Models often quote a number, or leave a postal code unquoted. The schema says which it is."""
    scanner = calls.scanner
    types = calls.write_key(key)
    yield from scanner.skip_spaces()
    is_quoted = yield from scanner.sees(*values.quotes)
    start = scanner.at
    if is_quoted and "string" not in types:
        calls.write(_typed((yield from values.text()), types))
    elif is_quoted or "string" not in types or (yield from scanner.sees("{", "[", "(")):
        yield from values.value(calls.write)
    else:
        yield from values.value(discard)
        word = scanner.text[start : scanner.at]
        calls.write(_typed(word, types | {"null"}))


def _typed(text: str, types: set[str]) -> str:
    """Returns the JSON for an unquoted text: what it spells if that has one of the types other
    than string, and else the text itself."""
    scanner = Scanner(text.strip(), ended=True)
    pieces = list[str]()
    with suppress(MalformedError):
        parsed(Values(scanner).value(pieces.append))
        value = "".join(pieces)
        if scanner.at == len(scanner.text) and has_type(json.loads(value), types - {"string"}):
            return value
    return f'"{escaped(text)}"'


def read_tags(calls: Calls) -> Parsing[None]:
    scanner = calls.scanner
    yield from scanner.expect(FUNCTION_TAG)
    name = yield from scanner.run(_TAG_VALUE)
    yield from scanner.expect(">")
    tag = yield from scanner.expect("<parameter=", "</function>", "{")
    calls.begin(name)
    if tag == "{":
        yield from read_arguments(calls, Values(scanner))
        yield from scanner.expect("</function>")
        return
    yield from read_tagged_arguments(calls, FUNCTION_TAGS, tag)


def read_tag_name(scanner: Scanner, tags: Tags) -> Parsing[str]:
    return (yield from scanner.run(_TAG_VALUE)).removesuffix(tags.quote)


def read_tagged_arguments(calls: Calls, tags: Tags, tag: str) -> Parsing[None]:
    """Reads to the end of a call, from just after its first argument's `tag` or its own last."""
    scanner = calls.scanner
    seen: set[str] = set()
    while tag == tags.key:
        key = yield from read_tag_name(scanner, tags)
        seen.add(key)
        for mark in tags.after_key:
            yield from scanner.expect(mark)
        if tags.has_lines:
            yield from scanner.take("\n")
        yield from _read_tag_value(calls, tags, calls.write_key(key), seen)
        tag = yield from scanner.expect(tags.key, tags.call_end)
    calls.end()


def _read_tag_value(calls: Calls, tags: Tags, types: set[str], seen: set[str]) -> Parsing[None]:
    """Reads a value and its closing tag. Strings are not quoted, so the schema gives the type."""
    scanner = calls.scanner
    start = scanner.at
    if "string" not in types:
        yield from scanner.skip_spaces()
        if (yield from scanner.sees("{", "[")):
            yield from Values(scanner).value(calls.write)
            yield from scanner.expect(tags.value_end)
            return
        scanner.at = start
    held: list[str] | None = []  # The text is held for as long as it may be of another type.

    def write(piece: str) -> None:
        nonlocal held
        if held is None:
            return calls.write(escaped(piece))
        held.append(piece)
        if "string" in types and not _may_be_other("".join(held).strip(), types):
            text = "".join(held)
            held = None
            calls.write(f'"{escaped(text)}')

    ends = (f"\n{tags.value_end}", tags.value_end) if tags.has_lines else (tags.value_end,)
    while mark := (yield from scanner.until(ends, write)):
        scanner.at += len(mark)
        if (yield from _ends_value(calls, tags, seen, is_as_taught=mark == ends[0])):
            return calls.write('"' if held is None else _typed("".join(held), types))
        write(mark)
    raise MalformedError


def _may_be_other(start: str, types: set[str]) -> bool:
    """Says whether a text that begins this way may still spell a value that is not a string."""
    if not start:
        return bool(types & ({*TYPES} - {"string"}))
    if start[0] in "{[(":
        return bool(types & {"object", "array"})
    return len(types) > 1 and re.fullmatch(r"[\w.+-]{1,400}", start) is not None


def _ends_value(calls: Calls, tags: Tags, seen: set[str], is_as_taught: bool) -> Parsing[bool]:
    """Nothing escapes a closing tag within a value, so only what follows shows that it is real."""
    scanner = calls.scanner
    start = scanner.at
    tag = yield from scanner.take_spaced(tags.key, tags.call_end)
    if tag == tags.key:
        key = yield from read_tag_name(scanner, tags)
        is_real = key not in seen and (is_as_taught or calls.declares(key))
    else:
        # If another closing tag comes before another call does, the value is not over yet.
        later = tag and (yield from scanner.until((tags.value_end, tags.call)))
        is_real = bool(tag) and later != tags.value_end
    scanner.at = start
    return is_real
