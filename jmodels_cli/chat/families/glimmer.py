"""Muse Glimmer. A reply is a run of messages, and the prompt holds the first `<|start|>assistant`:

<|start|>assistant to=self<|message|>Thinking.<|eom|>
<|start|>assistant to=f<|message|>A call, in tags.<|eom|>
<|start|>assistant to=user<|message|>The answer.
"""

import re
from collections.abc import Container, Sequence
from typing import Any

from jmodels_cli.chat.calls import Calls, Tags, read_tag_name, read_tagged_arguments
from jmodels_cli.chat.family import Envelope, Family, Kind, Thinking, with_every_part
from jmodels_cli.chat.forms import EnvelopeForm, tagged_arguments
from jmodels_cli.chat.grammar import Grammar, literal
from jmodels_cli.chat.json_schema import Schema
from jmodels_cli.chat.messages import Message, with_system_as_user
from jmodels_cli.chat.scanner import Parsing

OPENER = "<atem:function_calls>"
CLOSER = "</atem:function_calls>"
TAGS = Tags(
    call='<atem:invoke name="',
    key='<atem:parameter name="',
    after_key=(">",),
    value_end="</atem:parameter>",
    call_end="</atem:invoke>",
    quote='"',
)


class Glimmer(Envelope):
    start = "<|start|>"
    message = "<|message|>"
    end = "<|eom|>"
    tokens = start, message, end
    header_starts = start, message, "to="
    header_ends = (message,)
    other_ends = (start,)
    next_message = f"{start}assistant"
    thinking_header = f" to=self{message}"
    answer_header = f" to=user{message}"

    def kind_of(self, header: str, tools: Container[str] | None) -> Kind:
        recipient = match[1] if (match := re.search(r"to=([^\s<]+)", header)) else "user"
        if recipient == "user":
            return "answer"
        return "reasoning" if recipient == "self" or tools is None else "call"


class GlimmerForm(EnvelopeForm):
    """`<atem:invoke name="f"><atem:parameter name="a">1</atem:parameter></atem:invoke>`."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        yield from scanner.until((Glimmer.message,))
        yield from scanner.expect(Glimmer.message)
        yield from scanner.take_spaced(OPENER)
        yield from scanner.expect(TAGS.call)
        while True:
            name = yield from read_tag_name(scanner, TAGS)
            yield from scanner.expect(">")
            tag = yield from scanner.expect(TAGS.key, TAGS.call_end)
            # The template offers `f` as the recipient `f.*`, so the model may write `f.f`.
            space, _, inner = name.partition(".")
            calls.begin(inner if space == inner and name not in calls.schemas else name)
            yield from read_tagged_arguments(calls, TAGS, tag)
            if (yield from scanner.take_spaced(TAGS.call, CLOSER)) != TAGS.call:
                return

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        head = f'{name}{Glimmer.message}{OPENER}\n{TAGS.call}{name}">\n'
        tail = f"{TAGS.call_end}\n{CLOSER}"
        arguments = tagged_arguments(grammar, schema, TAGS, "\n")
        return f"{literal(head)} {arguments} {literal(tail)}"


class GlimmerFamily(Family):
    def fitted_messages(self, messages: list[Message]) -> list[Message]:
        """The template lists all the tools again in every system message, and agents send many."""
        return with_system_as_user(messages, 1)

    def fitted_tools(self, tools: Sequence[Any]) -> list[Any]:
        return with_every_part(tools)

    def fitted_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        usual = None if variables.get("enable_thinking", True) else "low"
        effort = variables.get("reasoning_effort", usual)
        strength = {"minimal": "low", "max": "xhigh"}.get(str(effort), effort)
        return {"reasoning_strength": strength} | variables


FORM = GlimmerForm(
    OPENER,
    " to=",
    separator=f"{Glimmer.end}{Glimmer.next_message} to=",
    tokens=Glimmer.tokens,
    answer_opener=Glimmer.answer_header,
)
FAMILY = GlimmerFamily((FORM,), Thinking.within(Glimmer(), Glimmer.thinking_header))
