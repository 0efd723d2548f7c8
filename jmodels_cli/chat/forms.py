"""The forms in which families of models write tool calls.

Each form can read its calls as they arrive, and give the grammar of a call. Reading is lenient,
and the grammar allows only what the family's template writes.
"""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from jmodels_cli.chat import harmony
from jmodels_cli.chat.grammar import Grammar, either, literal
from jmodels_cli.chat.json_schema import (
    TYPES,
    Schema,
    SchemaError,
    branches,
    has_type,
    moved,
    type_of,
    types_allowed,
)
from jmodels_cli.chat.scanner import MalformedError, Parsing, Scanner, Values, escaped, parsed

# A "call" part holds the call's id, and "arguments" parts hold pieces of their JSON.
Part = tuple[Literal["reasoning", "text", "call", "arguments"], str]

MISTRAL_OPENER = "[TOOL_CALLS]"
RESULT_TAGS = "<tool_response>", "</tool_response>"  # They are the generic form's.

_NAME, _KEYWORD = re.compile(r"[^\s<>(){}\[\],]*"), re.compile(r"[^=(),\s]*")
_TAG_VALUE = re.compile(r"[^<>\n]*")
_KEY = re.compile(r"""[\w"'.-]*""")
_CALL_KEYS = {"name", "arguments", "id", "type"}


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
        self.scanner, self._parts, self.schemas, self._salt = scanner, parts, schemas, salt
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
        digest = hashlib.sha256(f"{self._salt}{self.scanner.text[: self.scanner.at]}".encode())
        self.begun.append(Call(f"call_{digest.hexdigest()[:24]}", name))
        self._parts.append(("call", self.begun[-1].id))

    def write(self, piece: str) -> None:
        if piece:
            self.begun[-1].pieces.append(piece)
            self._parts.append(("arguments", piece))

    def write_key(self, key: str) -> set[str]:
        """Begins an argument, and returns the types that the tool allows for it."""
        self.write(f'{", " if self.begun[-1].pieces else "{"}"{escaped(key)}": ')
        schemas = [part.get("properties", {}).get(key) for part in self._objects()]
        known = [schema for schema in schemas if schema is not None]
        known = known or [part.get("additionalProperties") or True for part in self._objects()]
        return types_allowed({"anyOf": known or [True]}, self.schemas.get(self.begun[-1].name))

    def declares(self, key: str) -> bool:
        return any(key in part.get("properties", {}) for part in self._objects())

    def end(self) -> None:
        self.write("}" if self.begun[-1].pieces else "{}")
        self.begun[-1].is_whole, self.settled = True, self.scanner.at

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


@dataclass(frozen=True)
class Form(ABC):
    """Calls are written as the opener and the lead, each call with separators between them, and
    the closer."""

    sign: str  # A chat template that uses the form holds this text.
    opener: str
    lead: str = ""
    separator: str = ""
    closer: str = ""
    tokens: tuple[str, ...] = ()  # The parser needs these, even if they are control tokens.
    other_openers: tuple[str, ...] = ()
    ending: str = ""  # With this, the model hands over to the tools without ending its turn.
    answer_opener: str = ""  # A reply that calls nothing starts with this.

    @property
    def is_bare(self) -> bool:
        """Says whether a call is bare JSON, of which a reply holds one, at its very start."""
        return self.opener == "{"

    @property
    def is_single(self) -> bool:
        """Says whether a reply can hold only one call."""
        return not self.separator

    @property
    def openers(self) -> tuple[str, ...]:
        """Lists the marks that begin a call wherever they stand."""
        return () if self.is_bare else (self.opener, *self.other_openers)

    @abstractmethod
    def read(self, calls: Calls) -> Parsing[None]:
        """Reads from an opener on, as far as calls go, or raises MalformedError."""

    @abstractmethod
    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        """Returns the grammar of one call."""

    def write(self, functions: list[Any]) -> str:
        """Writes calls for a template that does not do so itself."""
        calls = self.separator.join(map(self._written, functions))
        return f"{self.opener}{self.lead}{calls}{self.closer}"

    def _written(self, function: Any) -> str:
        call = {"name": function["name"], "arguments": function["arguments"]}
        return json.dumps(call, ensure_ascii=False)


class JsonForm(Form):
    """`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`, or a list of such objects."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        if self.is_bare:
            return (yield from _read_json_call(calls, is_bare=True))
        yield from scanner.take(self.opener)
        if (yield from scanner.take_spaced("[")):
            yield from _read_json_call(calls)
            while (yield from Values(scanner).has_item("]", is_first=False)):
                yield from _read_json_call(calls)
        elif (yield from scanner.sees("<function=")):
            yield from _read_tags(calls)
        else:
            yield from _read_json_call(calls)
            while (yield from scanner.take_spaced(",")) or (yield from scanner.sees("{")):
                yield from _read_json_call(calls)

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        if self.is_bare:  # As JSON throughout, a call can start as an answer in JSON does.
            members = {
                "name": {"const": name},
                "parameters": moved(schema, "#/properties/parameters"),
            }
            call = {"properties": members, "required": [*members], "additionalProperties": False}
            return grammar.json({"type": "object", **call})
        head = literal(f'{{"name": "{escaped(name)}", "arguments": ')
        end = r'/(, "id": "[a-zA-Z0-9]{9}")?\}/' if self.opener == MISTRAL_OPENER else '"}"'
        return f"{head} {grammar.json(schema)} {end}"


class TagsForm(JsonForm):
    """`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, on many lines."""

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        end = "\n</parameter>\n"

        def option(branch: dict[str, Any]) -> str:
            if branch["type"] == "string":
                return grammar.raw_string(branch, end, end.rstrip())
            words = _python_words(branch, end)
            return either([*words, f"{grammar.json(branch, schema)} {literal(end)}"])

        def value(part: Schema) -> str:
            return grammar.rule(either(map(option, branches(part, schema))))

        around = "<parameter=", ">\n"
        members = either(
            grammar.members(b, around, "", value) + ' "</function>"' for b in _objects(schema)
        )
        return f"{literal(name + around[1])} {members}"


class MistralForm(Form):
    """`[TOOL_CALLS]f[ARGS]{"a": 1}`, in some versions with `[CALL_ID]` and an id after the name."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        yield from scanner.take(self.opener)
        yield from scanner.skip_spaces()
        name = yield from scanner.run(_NAME)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(_NAME)
        yield from scanner.take_spaced("[ARGS]")
        yield from scanner.expect("{")
        calls.begin(name)
        yield from _read_arguments(calls, Values(scanner))

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        head = literal(f"{name}[ARGS]")
        if self.sign == "[CALL_ID]":
            head = f'{literal(f"{name}[CALL_ID]")} /[a-zA-Z0-9]{{9}}/ "[ARGS]"'
        return f"{head} {grammar.json(schema)}"


class PythonForm(Form):
    """`<|tool_call_start|>[f(a=1), g(b="text")]<|tool_call_end|>`."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner, values = calls.scanner, Values(calls.scanner)
        yield from scanner.take(self.opener)
        is_list = yield from scanner.take_spaced("[")
        while True:
            yield from scanner.skip_spaces()
            if (yield from scanner.sees("{")):  # A system message can ask these models for JSON.
                yield from _read_json_call(calls)
            else:
                name = yield from scanner.run(_NAME)
                yield from scanner.expect("(")
                calls.begin(name)
                while (yield from values.has_item(")", is_first=not calls.begun[-1].pieces)):
                    key = yield from scanner.run(_KEYWORD)
                    yield from scanner.expect("=")
                    yield from _read_argument(calls, values, key)
                yield from _end_call(calls)
            if not is_list or not (yield from values.has_item("]", is_first=False)):
                return

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        def value(part: Schema) -> str:
            options = (
                _python_words(branch) or [grammar.json(branch, schema)]
                for branch in branches(part, schema)
            )
            return grammar.rule(either(word for words in options for word in words))

        members = either(
            grammar.members(b, ("", "="), ", ", value) + ' ")"' for b in _objects(schema)
        )
        return f"{literal(f'{name}(')} {members}"

    def _written(self, function: Any) -> str:
        def written(value: object) -> str:
            is_word = value is None or isinstance(value, bool)
            return str(value) if is_word else json.dumps(value, ensure_ascii=False)

        arguments = (f"{key}={written(value)}" for key, value in function["arguments"].items())
        return f"{function['name']}({', '.join(arguments)})"


@dataclass(frozen=True)
class GemmaForm(Form):
    """`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`."""

    quote: str = ""

    @staticmethod
    def of(opener: str, closer: str, quote: str, ending: str) -> "GemmaForm":
        tokens, separator = (opener, closer, quote, ending), f"{closer}{opener}call:"
        return GemmaForm(
            opener, opener, "call:", separator, closer, tokens, (), ending, quote=quote
        )

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        yield from scanner.take(self.opener)
        yield from scanner.take_spaced("call:")
        name = yield from scanner.run(_NAME)
        yield from scanner.expect("{")
        calls.begin(name)
        yield from _read_arguments(calls, Values(scanner, self.quote))

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        def value(part: Schema) -> str:
            return grammar.gemma_value(part, schema, self.quote)

        members = (
            grammar.members(b, ("", ":"), ",", value, is_sorted=True) for b in _objects(schema)
        )
        return f"{literal(name + '{')} {either(member + ' ' + literal('}') for member in members)}"


class HarmonyForm(Form):
    """A message to a function, as harmony.py describes it."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner, start = calls.scanner, calls.scanner.at
        yield from scanner.until((harmony.MESSAGE,))
        name = harmony.recipient(scanner.text[start : scanner.at])
        yield from scanner.expect(harmony.MESSAGE)
        yield from scanner.expect("{")
        calls.begin(name)
        yield from _read_arguments(calls, Values(scanner))

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        return f"{literal(name + harmony.CALL_HEADER[1])} {grammar.json(schema)}"


_TAGS = "<tool_call>", "</tool_call>"
_NEXT_TAG = "\n</tool_call>\n<tool_call>\n"
_MISTRAL = MISTRAL_OPENER, "[CALL_ID]", "[ARGS]"
_LFM2 = "<|tool_call_start|>", "<|tool_call_end|>"
_FUNCTION = "<function="

_GRANITE, _NEMOTRON = "<|tool_call|>", ("<TOOLCALL>", "</TOOLCALL>")

# The first form whose sign a template holds is the template's.
FORMS = (
    HarmonyForm(
        f"{harmony.CHANNEL}commentary",
        harmony.CALL_HEADER[0],
        tokens=harmony.TOKENS,
        answer_opener=harmony.ANSWER_HEADER,
    ),
    GemmaForm.of(
        "<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"
    ),
    GemmaForm.of("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    # Qwen3.5 and Qwen3-Coder
    TagsForm(
        _FUNCTION,
        _TAGS[0],
        f"\n{_FUNCTION}",
        _NEXT_TAG + _FUNCTION,
        f"\n{_TAGS[1]}",
        _TAGS,
        (_FUNCTION,),
    ),
    # Qwen2.5, Qwen3 and Hermes
    JsonForm(_TAGS[0], _TAGS[0], "\n", _NEXT_TAG, f"\n{_TAGS[1]}", _TAGS, (_FUNCTION,)),
    JsonForm("<|start_header_id|>ipython", "{"),  # Llama 3.1 and later
    MistralForm("[CALL_ID]", _MISTRAL[0], "", _MISTRAL[0], "", _MISTRAL),  # Mistral Small 3.2
    MistralForm("[ARGS]", _MISTRAL[0], "", _MISTRAL[0], "", _MISTRAL),  # Devstral and Ministral
    JsonForm(_MISTRAL[0], _MISTRAL[0], "[", ", ", "]", _MISTRAL),  # Mistral 7B and Nemo
    PythonForm("List of tools: ", _LFM2[0], "[", ", ", f"]{_LFM2[1]}", _LFM2),
    JsonForm(_GRANITE, _GRANITE, "[", ", ", "]", (_GRANITE,)),  # Granite 3
    JsonForm(_NEMOTRON[0], _NEMOTRON[0], "[", ", ", f"]{_NEMOTRON[1]}", _NEMOTRON),  # Nano 2
)
# This serves a template that has no tools. SmolLM2 was trained on such lists.
GENERIC = JsonForm("", _TAGS[0], "[", ", ", f"]{_TAGS[1]}", _TAGS, (_FUNCTION,))


def _objects(schema: Schema) -> list[dict[str, Any]]:
    return [branch for branch in branches(schema, schema) if branch["type"] == "object"]


def _python_words(branch: dict[str, Any], end: str = "") -> list[str]:
    words = (word for word in (None, True, False) if type_of(word) == branch["type"])
    return [literal(f"{word}{end}") for word in words if branch.get("const", word) is word]


def _read_json_call(calls: Calls, is_bare: bool = False) -> Parsing[None]:
    """Bare JSON may just as well be an answer, so it must name a tool and give arguments."""
    scanner = calls.scanner
    values = Values(scanner)
    yield from scanner.expect("{")
    name = ""
    keys: list[str] = []
    early_arguments_at = None
    has_begun = False
    while (yield from values.has_item("}", is_first=not keys)):
        key = yield from values.key()
        keys.append("arguments" if key == "parameters" else key)
        if keys[-1] == "name" and not has_begun:
            name = yield from values.text()
            if is_bare and name not in calls.schemas:
                raise MalformedError
        elif keys[-1] != "arguments":
            yield from values.value(len)
        elif keys.count("arguments") > 1:
            raise MalformedError
        elif not name:
            early_arguments_at = scanner.at
            yield from values.value(len)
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
    yield from _end_call(calls)


def _lacks_last_brace(scanner: Scanner) -> Parsing[bool]:
    """Models often go from the arguments straight to a closing mark, or to the end."""
    yield from scanner.skip_spaces()
    return bool((yield from scanner.sees("<", "]"))) or scanner.at == len(scanner.text)


def _read_arguments(calls: Calls, values: Values) -> Parsing[None]:
    """Reads the object that ends a call, from just after its opening brace."""
    yield from _read_members(calls, values)
    yield from _end_call(calls)


def _read_members(calls: Calls, values: Values) -> Parsing[None]:
    while (yield from values.has_item("}", is_first=not calls.begun[-1].pieces)):
        yield from _read_argument(calls, values, (yield from values.key()))


def _end_call(calls: Calls) -> Parsing[None]:
    """If another argument follows a call, its bracket was closed too early, and it is broken."""
    scanner = calls.scanner
    end = scanner.at
    if (yield from scanner.take_spaced(",")):
        yield from scanner.skip_spaces()
        if (yield from scanner.run(_KEY)) and (yield from scanner.take_spaced(":", "=")):
            raise MalformedError
    scanner.at = end
    calls.end()


def _read_argument(calls: Calls, values: Values, key: str) -> Parsing[None]:
    """Models often quote a number, or leave a postal code unquoted. The schema says which it is."""
    scanner, types = calls.scanner, calls.write_key(key)
    yield from scanner.skip_spaces()
    is_quoted, start = (yield from scanner.sees(*values.quotes)), scanner.at
    if is_quoted and "string" not in types:
        calls.write(_typed((yield from values.text()), types))
    elif is_quoted or "string" not in types or (yield from scanner.sees("{", "[", "(")):
        yield from values.value(calls.write)
    else:
        yield from values.value(len)
        word = scanner.text[start : scanner.at]
        calls.write(_typed(word, types | {"null"}))


def _typed(text: str, types: set[str]) -> str:
    """Returns the JSON for an unquoted text: what it spells if that has one of the types other
    than string, and else the text itself."""
    scanner, pieces = Scanner(text.strip(), ended=True), list[str]()
    with suppress(MalformedError):
        parsed(Values(scanner).value(pieces.append))
        value = "".join(pieces)
        if scanner.at == len(scanner.text) and has_type(json.loads(value), types - {"string"}):
            return value
    return f'"{escaped(text)}"'


def _read_tags(calls: Calls) -> Parsing[None]:
    scanner = calls.scanner
    yield from scanner.expect(_FUNCTION)
    name = yield from scanner.run(_TAG_VALUE)
    yield from scanner.expect(">")
    tag = yield from scanner.expect("<parameter=", "</function>", "{")
    calls.begin(name)
    if tag == "{":
        yield from _read_arguments(calls, Values(scanner))
        yield from scanner.expect("</function>")
        return
    seen: set[str] = set()
    while tag == "<parameter=":
        seen.add(key := (yield from scanner.run(_TAG_VALUE)))
        yield from scanner.expect(">")
        yield from scanner.take("\n")
        yield from _read_tag_value(calls, calls.write_key(key), seen)
        tag = yield from scanner.expect("<parameter=", "</function>")
    calls.end()


def _read_tag_value(calls: Calls, types: set[str], seen: set[str]) -> Parsing[None]:
    """Reads a value and its closing tag. Strings are not quoted, so the schema gives the type."""
    scanner, start = calls.scanner, calls.scanner.at
    if "string" not in types:
        yield from scanner.skip_spaces()
        if (yield from scanner.sees("{", "[")):
            yield from Values(scanner).value(calls.write)
            yield from scanner.expect("</parameter>")
            return
        scanner.at = start
    held: list[str] | None = []  # The text is held for as long as it may be of another type.

    def write(piece: str) -> None:
        nonlocal held
        if held is None:
            return calls.write(escaped(piece))
        held.append(piece)
        if "string" in types and not _may_be_other("".join(held).strip(), types):
            text, held = "".join(held), None
            calls.write(f'"{escaped(text)}')

    while mark := (yield from scanner.until(("\n</parameter>", "</parameter>"), write)):
        scanner.at += len(mark)
        if (yield from _ends_value(calls, seen, on_own_line=mark[0] == "\n")):
            return calls.write('"' if held is None else _typed("".join(held), types))
        write(mark)
    raise MalformedError


def _may_be_other(start: str, types: set[str]) -> bool:
    """Says whether a text that begins this way may still spell a value that is not a string."""
    if not start or start[0] in "{[(":
        return bool(types & ({"object", "array"} if start else {*TYPES} - {"string"}))
    return len(types) > 1 and re.fullmatch(r"[\w.+-]{1,400}", start) is not None


def _ends_value(calls: Calls, seen: set[str], on_own_line: bool) -> Parsing[bool]:
    """Nothing escapes a closing tag within a value, so only what follows shows that it is real."""
    scanner, start = calls.scanner, calls.scanner.at
    tag = yield from scanner.take_spaced("<parameter=", "</function>")
    if tag == "<parameter=":
        key = yield from scanner.run(_TAG_VALUE)
        is_real = key not in seen and (on_own_line or calls.declares(key))
    else:
        # If another closing tag comes before another call does, the value is not over yet.
        later = tag and (yield from scanner.until(("</parameter>", _FUNCTION)))
        is_real = bool(tag) and later != "</parameter>"
    scanner.at = start
    return is_real
