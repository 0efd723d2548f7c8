"""The forms in which families of models write tool calls.

Each form can read its calls as they arrive, and give the grammar of a call. Reading is lenient,
and the grammar allows only what the family's template writes.
"""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from jmodels_cli.chat import harmony
from jmodels_cli.chat.calls import (
    ATEM_TAGS,
    FUNCTION_TAG,
    GLM_TAGS,
    QWEN_TAGS,
    Calls,
    Tags,
    end_call,
    read_argument,
    read_arguments,
    read_json_call,
    read_tag_name,
    read_tagged_arguments,
    read_tags,
)
from jmodels_cli.chat.envelopes import Glimmer, Inkling
from jmodels_cli.chat.grammar import Grammar, either, literal
from jmodels_cli.chat.json_schema import (
    Schema,
    branches,
    moved,
    type_of,
)
from jmodels_cli.chat.scanner import Parsing, Values, escaped

MISTRAL_OPENER = "[TOOL_CALLS]"
RESULT_TAGS = "<tool_response>", "</tool_response>"  # They are the generic form's.

_ATEM = "<atem:function_calls>", "</atem:function_calls>"
_NAME, _KEYWORD = re.compile(r"[^\s<>(){}\[\],]*"), re.compile(r"[^=(),\s]*")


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
        end = r'/(, "id": "[a-zA-Z0-9]{9}")?\}/' if self.opener == MISTRAL_OPENER else '"}"'
        return f"{head} {grammar.json(schema)} {end}"


class TagsForm(JsonForm):
    """`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, on many lines."""

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        head = f"{name}>\n"
        arguments = _tagged_arguments(grammar, schema, QWEN_TAGS, "\n")
        return f"{literal(head)} {arguments} {literal(QWEN_TAGS.call_end)}"


class GlmForm(Form):
    """`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        yield from scanner.take(self.opener)
        yield from scanner.skip_spaces()
        if (yield from scanner.sees("{")):
            return (yield from read_json_call(calls))
        name = yield from scanner.run(_NAME)
        tag = yield from scanner.expect(GLM_TAGS.key, GLM_TAGS.call_end)
        calls.begin(name)
        yield from read_tagged_arguments(calls, GLM_TAGS, tag)

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        return f"{literal(name)} {_tagged_arguments(grammar, schema, GLM_TAGS, '')}"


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
        yield from read_arguments(calls, Values(scanner))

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
                yield from read_json_call(calls)
            else:
                name = yield from scanner.run(_NAME)
                yield from scanner.expect("(")
                calls.begin(name)
                while (yield from values.has_item(")", is_first=not calls.begun[-1].pieces)):
                    key = yield from scanner.run(_KEYWORD)
                    yield from scanner.expect("=")
                    yield from read_argument(calls, values, key)
                yield from end_call(calls)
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
        yield from read_arguments(calls, Values(scanner, self.quote))

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        def value(part: Schema) -> str:
            return grammar.gemma_value(part, schema, self.quote)

        members = (
            grammar.members(b, ("", ":"), ",", value, is_sorted=True) for b in _objects(schema)
        )
        return f"{literal(name + '{')} {either(member + ' ' + literal('}') for member in members)}"


class EnvelopeForm(Form):
    """A call is a message of its own, which only its header tells from others."""

    @property
    def openers(self) -> tuple[str, ...]:
        return ()


class GlimmerForm(EnvelopeForm):
    """`<atem:invoke name="f"><atem:parameter name="a">1</atem:parameter></atem:invoke>`."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        yield from scanner.until((Glimmer.message,))
        yield from scanner.expect(Glimmer.message)
        yield from scanner.take_spaced(_ATEM[0])
        yield from scanner.expect(ATEM_TAGS.call)
        while True:
            name = yield from read_tag_name(scanner, ATEM_TAGS)
            yield from scanner.expect(">")
            tag = yield from scanner.expect(ATEM_TAGS.key, ATEM_TAGS.call_end)
            # The template offers `f` as the recipient `f.*`, so the model may write `f.f`.
            space, _, inner = name.partition(".")
            calls.begin(inner if space == inner and name not in calls.schemas else name)
            yield from read_tagged_arguments(calls, ATEM_TAGS, tag)
            if (yield from scanner.take_spaced(ATEM_TAGS.call, _ATEM[1])) != ATEM_TAGS.call:
                return

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        head = f'{name}{Glimmer.message}{_ATEM[0]}\n{ATEM_TAGS.call}{name}">\n'
        tail = f"{ATEM_TAGS.call_end}\n{_ATEM[1]}"
        arguments = _tagged_arguments(grammar, schema, ATEM_TAGS, "\n")
        return f"{literal(head)} {arguments} {literal(tail)}"


class InklingForm(EnvelopeForm):
    """`f<|content_invoke_tool_json|>{"name":"f","args":{"a":1}}`."""

    def read(self, calls: Calls) -> Parsing[None]:
        yield from calls.scanner.until((Inkling.call,))
        yield from calls.scanner.expect(Inkling.call)
        yield from read_json_call(calls, alias="args")

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        head = f'{name}{Inkling.call}{{"name":"{escaped(name)}","args":'
        return f'{literal(head)} {grammar.json(schema)} "}}"'


class HarmonyForm(EnvelopeForm):
    """A message to a function, as harmony.py describes it."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner, start = calls.scanner, calls.scanner.at
        yield from scanner.until((harmony.MESSAGE,))
        name = harmony.recipient(scanner.text[start : scanner.at])
        yield from scanner.expect(harmony.MESSAGE)
        yield from scanner.expect("{")
        calls.begin(name)
        yield from read_arguments(calls, Values(scanner))

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        return f"{literal(name + harmony.CALL_HEADER[1])} {grammar.json(schema)}"


_TAGS = "<tool_call>", "</tool_call>"
_NEXT_TAG = "\n</tool_call>\n<tool_call>\n"
_GLM = *_TAGS, GLM_TAGS.key, *GLM_TAGS.after_key, GLM_TAGS.value_end, "<|observation|>"
_MISTRAL = MISTRAL_OPENER, "[CALL_ID]", "[ARGS]"
_LFM2 = "<|tool_call_start|>", "<|tool_call_end|>"

_GRANITE, _NEMOTRON = "<|tool_call|>", ("<TOOLCALL>", "</TOOLCALL>")

# The first form whose sign a template holds is the template's.
FORMS = (
    HarmonyForm(
        f"{harmony.CHANNEL}commentary",
        harmony.CALL_HEADER[0],
        tokens=harmony.TOKENS,
        answer_opener=harmony.Harmony.answer_header,
    ),
    GlimmerForm(
        _ATEM[0],
        " to=",
        separator=f"{Glimmer.end}{Glimmer.next_message} to=",
        tokens=Glimmer.tokens,
        answer_opener=Glimmer.answer_header,
    ),
    InklingForm(
        Inkling.call,
        Inkling.start,
        separator=Inkling.end + Inkling.start,
        closer=Inkling.end,
        tokens=Inkling.tokens,
        answer_opener=Inkling.answer_header,
    ),
    GlmForm(GLM_TAGS.key, _TAGS[0], "", _TAGS[1] + _TAGS[0], _TAGS[1], _GLM, ending=_GLM[-1]),
    GemmaForm.of(
        "<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"
    ),
    GemmaForm.of("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    # Qwen3.5 and Qwen3-Coder
    TagsForm(
        FUNCTION_TAG,
        _TAGS[0],
        f"\n{FUNCTION_TAG}",
        _NEXT_TAG + FUNCTION_TAG,
        f"\n{_TAGS[1]}",
        _TAGS,
        (FUNCTION_TAG,),
    ),
    # Qwen2.5, Qwen3 and Hermes
    JsonForm(_TAGS[0], _TAGS[0], "\n", _NEXT_TAG, f"\n{_TAGS[1]}", _TAGS, (FUNCTION_TAG,)),
    JsonForm("<|start_header_id|>ipython", "{"),  # Llama 3.1 and later
    MistralForm("[CALL_ID]", _MISTRAL[0], "", _MISTRAL[0], "", _MISTRAL),  # Mistral Small 3.2
    MistralForm("[ARGS]", _MISTRAL[0], "", _MISTRAL[0], "", _MISTRAL),  # Devstral and Ministral
    JsonForm(_MISTRAL[0], _MISTRAL[0], "[", ", ", "]", _MISTRAL),  # Mistral 7B and Nemo
    PythonForm("List of tools: ", _LFM2[0], "[", ", ", f"]{_LFM2[1]}", _LFM2),
    JsonForm(_GRANITE, _GRANITE, "[", ", ", "]", (_GRANITE,)),  # Granite 3
    JsonForm(_NEMOTRON[0], _NEMOTRON[0], "[", ", ", f"]{_NEMOTRON[1]}", _NEMOTRON),  # Nano 2
)
# This serves a template that has no tools. SmolLM2 was trained on such lists.
GENERIC = JsonForm("", _TAGS[0], "[", ", ", f"]{_TAGS[1]}", _TAGS, (FUNCTION_TAG,))


def _objects(schema: Schema) -> list[dict[str, Any]]:
    return [branch for branch in branches(schema, schema) if branch["type"] == "object"]


def _tagged_arguments(grammar: Grammar, schema: Schema, tags: Tags, after_each: str) -> str:
    edge = "\n" * tags.has_lines
    end = edge + tags.value_end + after_each

    def option(branch: dict[str, Any]) -> str:
        if branch["type"] == "string":
            return grammar.raw_string(branch, end, end.rstrip())
        words = _python_words(branch, end) if tags is QWEN_TAGS else []
        return either([*words, f"{grammar.json(branch, schema)} {literal(end)}"])

    def value(part: Schema) -> str:
        return grammar.rule(either(map(option, branches(part, schema))))

    around = tags.key, tags.quote + "".join(tags.after_key) + edge
    return either(grammar.members(b, around, "", value) or '""' for b in _objects(schema))


def _python_words(branch: dict[str, Any], end: str = "") -> list[str]:
    words = (word for word in (None, True, False) if type_of(word) == branch["type"])
    return [literal(f"{word}{end}") for word in words if branch.get("const", word) is word]
