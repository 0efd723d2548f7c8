"""What a family of models can have of its own: forms of call, marks of thinking, and quirks of its
template. Each family is one file in `families/`."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jmodels_cli.chat.forms import Form
from jmodels_cli.chat.messages import Message

Kind = Literal["reasoning", "call", "preamble", "answer"]


class Envelope(ABC):
    """The headers of a reply that is a run of messages, each of which says what it is."""

    tokens: tuple[str, ...]
    header_starts: tuple[str, ...]
    header_ends: tuple[str, ...]
    end: str  # It closes a message that is not the turn's last.
    other_ends: tuple[str, ...]  # These show that a message is over, although it was not closed.
    next_message = ""  # This comes between `end` and the next header.
    thinking_header: str
    answer_header: str
    final_kinds: tuple[Kind, ...] = ()  # Nothing follows one of these.

    @abstractmethod
    def kind_of(self, header: str, tools: Container[str] | None) -> Kind:
        """A message to a tool is part of the thinking, if the client offered none."""


@dataclass(frozen=True)
class Thinking:
    """The marks that a family of models puts around its thinking."""

    opener: str
    closer: str
    padding: str = ""  # The template puts this between the closer and the answer.
    label: str = ""  # If the opener has one, both marks are never text, wherever they stand.
    edge: str = "\n"  # The template puts this just within both marks.
    sign: str = ""  # A template that uses the style holds this text, or else the closer.
    switch: str = "enable_thinking"  # This is the template's variable.
    answer_tags: tuple[str, ...] = ()  # These stand around the answer, and are dropped.
    envelope: Envelope | None = None

    @staticmethod
    def within(envelope: Envelope, sign: str) -> "Thinking":
        marks = envelope.thinking_header, envelope.end, envelope.next_message
        return Thinking(*marks, edge="", sign=sign, envelope=envelope)

    @property
    def opening(self) -> str:
        return self.opener + self.label

    @property
    def answer_opener(self) -> str:
        """No answer comes without this, which follows the padding."""
        return self.envelope.answer_header if self.envelope else ""

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.envelope.tokens if self.envelope else (self.opener, self.closer)


# Many families use these marks, and a model whose template shows none may too.
USUAL_THINKING = Thinking("<think>", "</think>", "\n\n")


@dataclass(frozen=True)
class Family:
    """A template is a family's if it holds the sign of one of its forms, or that of its thinking.
    The methods do for the template what it cannot do itself."""

    forms: tuple[Form, ...] = ()  # The first whose sign a template holds is the template's.
    thinking: Thinking | None = None
    # Templates borrow marks. Of two families whose signs one holds, the higher priority wins.
    priority: int = 0

    def fitted_messages(self, messages: list[Message]) -> list[Message]:
        return messages

    def fitted_tools(self, tools: Sequence[Any]) -> list[Any]:
        return list(tools)

    def fitted_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Says in the template's own terms how much to think."""
        return variables

    def mended_after_calls(self, prompt: str) -> str:
        """Takes the rendering of a conversation that holds calls or their results."""
        return prompt


def with_every_part(tools: Sequence[Any]) -> list[Any]:
    """Some templates fail on a tool that lacks a description or parameters."""
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    given = ({k: v for k, v in tool["function"].items() if v is not None} for tool in tools)
    return [{**t, "function": usual | f} for t, f in zip(tools, given, strict=True)]
