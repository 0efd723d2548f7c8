"""What a form of tool call is, and the forms and rules that several families share.

Each form can read its calls as they arrive, and give the grammar of a call. Reading is lenient,
and the grammar allows only what the family's template writes.
"""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from jmodels_cli.chat.calls import FUNCTION_TAG, Calls, Tags, read_json_call, read_tags
from jmodels_cli.chat.grammar import Grammar, either, literal
from jmodels_cli.chat.json_schema import Schema, branches, moved, type_of
from jmodels_cli.chat.scanner import Parsing, Values, escaped

CALL_TAGS = "<tool_call>", "</tool_call>"
RESULT_TAGS = "<tool_response>", "</tool_response>"  # They are the generic form's.
NAME = re.compile(r"[^\s<>(){}\[\],]*")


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
    quote: str = ""  # If strings stand between two of these, they have no escapes.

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

    @property
    def starts(self) -> tuple[str, ...]:
        """Lists the texts after which a grammar takes the first call's `rule`."""
        return (self.opener + self.lead,)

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

    CALL_END = '"}"'  # The grammar of what follows the arguments.

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        if self.is_bare:
            return (yield from read_json_call(calls, is_bare=True))
        yield from scanner.take(self.opener)
        if (yield from scanner.take_spaced("[")):
            yield from read_json_call(calls)
            while (yield from Values(scanner).has_item("]", is_first=False)):
                yield from read_json_call(calls)
        elif (yield from scanner.sees("<function=")):
            yield from read_tags(calls)
        else:
            yield from read_json_call(calls)
            while (yield from scanner.take_spaced(",")) or (yield from scanner.sees("{")):
                yield from read_json_call(calls)

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        if self.is_bare:  # As JSON throughout, a call can start as an answer in JSON does.
            members = {
                "name": {"const": name},
                "parameters": moved(schema, "#/properties/parameters"),
            }
            call = {"properties": members, "required": [*members], "additionalProperties": False}
            return grammar.json({"type": "object", **call})
        head = literal(f'{{"name": "{escaped(name)}", "arguments": ')
        return f"{head} {grammar.json(schema)} {self.CALL_END}"


class EnvelopeForm(Form):
    """A call is a message of its own, which only its header tells from others."""

    @property
    def openers(self) -> tuple[str, ...]:
        return ()


# This serves a template that has no tools. SmolLM2 was trained on such lists.
GENERIC = JsonForm("", CALL_TAGS[0], "[", ", ", f"]{CALL_TAGS[1]}", CALL_TAGS, (FUNCTION_TAG,))


def objects_of(schema: Schema) -> list[dict[str, Any]]:
    return [branch for branch in branches(schema, schema) if branch["type"] == "object"]


def tagged_arguments(grammar: Grammar, schema: Schema, tags: Tags, after_each: str) -> str:
    edge = "\n" if tags.has_lines else ""
    end = edge + tags.value_end + after_each

    def option(branch: dict[str, Any]) -> str:
        if branch["type"] == "string":
            return grammar.raw_string(branch, end, end.rstrip())
        words = python_words(branch, end) if tags.has_python_words else []
        return either([*words, f"{grammar.json(branch, schema)} {literal(end)}"])

    def value(part: Schema) -> str:
        return grammar.rule(either(map(option, branches(part, schema))))

    around = tags.key, tags.quote + "".join(tags.after_key) + edge
    return either(grammar.members(b, around, "", value) or '""' for b in objects_of(schema))


def python_words(branch: dict[str, Any], end: str = "") -> list[str]:
    words = (word for word in (None, True, False) if type_of(word) == branch["type"])
    return [literal(f"{word}{end}") for word in words if branch.get("const", word) is word]
