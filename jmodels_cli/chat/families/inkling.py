"""Inkling. A reply is a run of messages, of which the prompt holds nothing:

<|message_model|><|content_thinking|>Thinking.<|end_message|>
<|message_model|><|content_text|>The answer.<|end_message|>
<|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{}}<|end_message|>
"""

from collections.abc import Container, Sequence
from typing import Any

from jmodels_cli.chat.calls import Calls, read_json_call
from jmodels_cli.chat.family import Envelope, Family, Kind, Thinking, with_every_part
from jmodels_cli.chat.forms import EnvelopeForm
from jmodels_cli.chat.grammar import Grammar, literal
from jmodels_cli.chat.json_schema import Schema
from jmodels_cli.chat.scanner import Parsing, escaped


class Inkling(Envelope):
    start = "<|message_model|>"
    end = "<|end_message|>"
    thinking = "<|content_thinking|>"
    text = "<|content_text|>"
    call = "<|content_invoke_tool_json|>"
    header_ends = thinking, text, call
    header_starts = start, *header_ends
    tokens = *header_starts, end
    other_ends = (start,)
    thinking_header = start + thinking
    answer_header = start + text

    def kind_of(self, header: str, tools: Container[str] | None) -> Kind:
        if header.endswith(self.call):
            return "reasoning" if tools is None else "call"
        return "reasoning" if header.endswith(self.thinking) else "answer"


class InklingForm(EnvelopeForm):
    """`f<|content_invoke_tool_json|>{"name":"f","args":{"a":1}}`."""

    def read(self, calls: Calls) -> Parsing[None]:
        yield from calls.scanner.until((Inkling.call,))
        yield from calls.scanner.expect(Inkling.call)
        yield from read_json_call(calls, alias="args")

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        head = f'{name}{Inkling.call}{{"name":"{escaped(name)}","args":'
        return f'{literal(head)} {grammar.json(schema)} "}}"'


class InklingFamily(Family):
    def fitted_tools(self, tools: Sequence[Any]) -> list[Any]:
        return with_every_part(tools)

    def fitted_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        thinks = variables.get("enable_thinking", True)
        return variables if thinks else variables | {"reasoning_effort": "none"}


FORM = InklingForm(
    Inkling.call,
    Inkling.start,
    separator=Inkling.end + Inkling.start,
    closer=Inkling.end,
    tokens=Inkling.tokens,
    answer_opener=Inkling.answer_header,
)
FAMILY = InklingFamily((FORM,), Thinking.within(Inkling(), Inkling.thinking))
