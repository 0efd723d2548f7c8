"""Reads tool calls, in the form in which each family of models writes them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict

from jmodels_cli.errors import JModelsError

Tool = Mapping[str, Any]
Schemas = Mapping[str, Any]  # It maps each tool's name to its `parameters`.


class Call(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Call


@dataclass(frozen=True)
class Format:
    """One way of writing calls."""

    sign: str  # A chat template that uses the format holds this text.
    opener: str
    closer: str
    read: Callable[[str, Schemas], Call]  # It parses the text between them, or raises ValueError.
    tokens: tuple[str, ...] = ()  # The parser needs these, even if they are control tokens.
    ending: str = ""  # With this, the model hands over to the tools without ending its turn.

    @property
    def whole_reply(self) -> bool:
        """Says whether a call is bare JSON, which counts only if it is the whole reply."""
        return not self.closer


def _call(name: object, arguments: object) -> Call:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("it lacks a name or arguments")
    return {"name": name, "arguments": arguments}


def _read_json(text: str, schemas: Schemas) -> Call:
    call = json.loads(text)
    if not isinstance(call, dict):
        raise ValueError("it is no object")
    return _call(call.get("name"), call.get("arguments", call.get("parameters")))


def _read_tags(text: str, schemas: Schemas) -> Call:
    """Reads a call in XML tags. Strings are not quoted, so only the schema tells "1" from 1."""
    if not (function := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL)):
        raise ValueError("it has no function")
    arguments = {}
    for key, value in re.findall(
        r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], re.DOTALL
    ):
        arguments[key] = value
        with suppress(LookupError, TypeError, ValueError):
            if "string" not in schemas[function[1]]["properties"][key].get("type", ""):
                arguments[key] = json.loads(
                    {"True": "true", "False": "false", "None": "null"}.get(value, value)
                )
    return _call(function[1], arguments)


def _read_gemma(quote: str, text: str, schemas: Schemas) -> Call:
    """Reads Gemma's variant of JSON, with bare keys, and unescaped strings between two tokens."""
    name, brace, body = text.strip().removeprefix("call:").partition("{")
    parts = [
        json.dumps(part)
        if index % 2
        else re.sub(r'([{,])\s*([^{}\[\],:"]+?)\s*:', r'\1"\2":', part)
        for index, part in enumerate((brace + body).split(quote))
    ]
    return _call(name, json.loads("".join(parts)))


def _gemma(opener: str, closer: str, quote: str, ending: str) -> Format:
    tokens = opener, closer, quote, ending
    return Format(opener, opener, closer, partial(_read_gemma, quote), tokens, ending)


_TAGS = "<tool_call>", "</tool_call>"
FORMATS = (
    _gemma("<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"),
    _gemma("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    Format("<function=", *_TAGS, _read_tags, _TAGS),  # Qwen3.5 and Qwen3-Coder
    Format("<tool_call>", *_TAGS, _read_json, _TAGS),  # Qwen2.5, Qwen3, SmolLM3 and Hermes
    Format("<|start_header_id|>ipython", "{", "", _read_json),  # Llama 3.1 and later
)


class Tools:
    """The tools of one request, and the way that the model calls them."""

    def __init__(self, template: str, tools: Sequence[Tool]) -> None:
        formats = [format for format in FORMATS if format.sign in template]
        if not formats:
            raise JModelsError("the model's chat template has no tool calls that jmodels can read")
        self.format = formats[0]
        functions = [t.get("function") if isinstance(t, Mapping) else None for t in tools]
        self._schemas = {}
        for function in functions:
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise JModelsError("each tool must be a dict whose 'function' has a 'name'")
            self._schemas[function["name"]] = function.get("parameters")

    def parse(self, text: str) -> tuple[list[Call], str]:
        """Returns the calls in a text that starts with one, and the text that is left over."""
        format, calls = self.format, []

        def take(match: re.Match[str]) -> str:
            try:
                calls.append(format.read(match[1], self._schemas))
            except (ValueError, RecursionError):
                return match[0]
            return ""

        pattern = f"{re.escape(format.opener)}(.*?){re.escape(format.closer)}"
        rest = re.sub("(.+)" if format.whole_reply else pattern, take, text, flags=re.DOTALL)
        return calls, rest.removesuffix(format.ending).strip() if calls else rest
