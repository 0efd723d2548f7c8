"""Harmony, the format of gpt-oss. A reply is a run of messages, each with a header:

    <|channel|>analysis<|message|>Thinking.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}
    <|start|>assistant<|channel|>final<|message|>The answer.

The prompt holds the first `<|start|>assistant`. The token after a call or an answer ends the turn.
"""

import json
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from jmodels_cli.chat.calls import Calls, read_arguments
from jmodels_cli.chat.family import Envelope, Family, Kind, Thinking
from jmodels_cli.chat.forms import EnvelopeForm
from jmodels_cli.chat.grammar import Grammar, literal
from jmodels_cli.chat.json_schema import Schema
from jmodels_cli.chat.messages import Message
from jmodels_cli.chat.scanner import Parsing, Values

START = "<|start|>"
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END = "<|end|>"
TOKENS = START, CHANNEL, "<|constrain|>", MESSAGE, END
CALL_HEADER = f"{CHANNEL}commentary to=functions.", f" <|constrain|>json{MESSAGE}"

# The model knows three levels of effort.
_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
# The recipient may stand before the channel or after it.
_RECIPIENT = re.compile(r"(?<![\w.])to=(functions\.)?([^\s<]+)")


def recipient(header: str) -> str:
    return match[2] if (match := _RECIPIENT.search(header)) else ""


class Harmony(Envelope):
    tokens = TOKENS
    header_starts = *TOKENS[:-1], "to="
    header_ends = (MESSAGE,)
    end = END
    other_ends = START, CHANNEL
    next_message = f"{START}assistant"
    thinking_header = f"{CHANNEL}analysis{MESSAGE}"
    answer_header = f"{CHANNEL}final{MESSAGE}"
    final_kinds = "answer", "call"

    def kind_of(self, header: str, tools: Container[str] | None) -> Kind:
        """The model's own tools, such as its browser, count only if the client offered them."""
        if match := _RECIPIENT.search(header):
            return "call" if tools is not None and (match[1] or match[2] in tools) else "reasoning"
        channel = header.partition(CHANNEL)[2].lstrip()
        if channel.startswith("analysis"):
            return "reasoning"
        return "preamble" if channel.startswith("commentary") else "answer"


class HarmonyForm(EnvelopeForm):
    """A message to a function."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        start = scanner.at
        yield from scanner.until((MESSAGE,))
        name = recipient(scanner.text[start : scanner.at])
        yield from scanner.expect(MESSAGE)
        yield from scanner.expect("{")
        calls.begin(name)
        yield from read_arguments(calls, Values(scanner))

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        return f"{literal(name + CALL_HEADER[1])} {grammar.json(schema)}"


class HarmonyFamily(Family):
    def fitted_messages(self, messages: list[Message]) -> list[Message]:
        """The template shows the thinking that led to a call, and takes it or text but not both."""

        def fitted(message: Message) -> Message:
            rest = {key: value for key, value in message.items() if key != "thinking"}
            if "tool_calls" not in message:
                return rest
            texts = message.get("thinking") or message.get("reasoning_content"), message["content"]
            return rest | {"content": "", "thinking": "\n\n".join(map(str, filter(None, texts)))}

        return list(map(fitted, messages))

    def fitted_tools(self, tools: Sequence[Any]) -> list[Any]:
        """The template joins descriptions, and the defaults of choices, to text as they are."""

        def fitted(schema: Any) -> Any:
            if not isinstance(schema, Mapping):
                return schema
            is_choice = "default" in schema and schema.keys() & {"enum", "oneOf"}
            if is_choice and not isinstance(schema["default"], str):
                return {**schema, "default": json.dumps(schema["default"])}
            return schema

        def fitted_function(function: Any) -> Any:
            result = {**function, "description": function.get("description") or ""}
            match function.get("parameters"):
                case {"properties": Mapping() as listed} as parameters:
                    properties = {name: fitted(schema) for name, schema in listed.items()}
                    result["parameters"] = {**parameters, "properties": properties}
            return result

        return [{**tool, "function": fitted_function(tool["function"])} for tool in tools]

    def fitted_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        effort = variables.get(
            "reasoning_effort", "medium" if variables.get("enable_thinking", True) else "low"
        )
        return variables | {"reasoning_effort": _EFFORTS.get(str(effort), effort)}


FORM = HarmonyForm(
    f"{CHANNEL}commentary", CALL_HEADER[0], tokens=TOKENS, answer_opener=Harmony.answer_header
)
FAMILY = HarmonyFamily((FORM,), Thinking.within(Harmony(), Harmony.thinking_header))
