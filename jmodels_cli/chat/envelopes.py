"""Replies that are a run of messages, each with a header that says what it is.

Muse Glimmer's prompt holds the first `<|start|>assistant`:

    <|start|>assistant to=self<|message|>Thinking.<|eom|>
    <|start|>assistant to=f<|message|>A call, in tags.<|eom|>
    <|start|>assistant to=user<|message|>The answer.

Inkling's holds nothing of the reply:

    <|message_model|><|content_thinking|>Thinking.<|end_message|>
    <|message_model|><|content_text|>The answer.<|end_message|>
    <|message_model|>f<|content_invoke_tool_json|>{"name":"f","args":{}}<|end_message|>

harmony.py has gpt-oss's.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal

Kind = Literal["reasoning", "call", "preamble", "answer"]


class Envelope(ABC):
    """One family's headers, and what its template needs done for it."""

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

    @abstractmethod
    def fitted_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Says in the template's own terms how much to think."""

    def fitted_messages(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        return list(messages)

    def fitted_tools(self, tools: Sequence[Any]) -> list[Any]:
        """The templates fail on a tool that lacks a part."""
        usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
        given = ({k: v for k, v in tool["function"].items() if v is not None} for tool in tools)
        return [{**t, "function": usual | f} for t, f in zip(tools, given, strict=True)]


class Glimmer(Envelope):
    start, message, end = "<|start|>", "<|message|>", "<|eom|>"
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

    def fitted_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        usual = None if variables.get("enable_thinking", True) else "low"
        effort = variables.get("reasoning_effort", usual)
        strength = {"minimal": "low", "max": "xhigh"}.get(str(effort), effort)
        return {"reasoning_strength": strength} | variables


class Inkling(Envelope):
    start, end = "<|message_model|>", "<|end_message|>"
    thinking, text = "<|content_thinking|>", "<|content_text|>"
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

    def fitted_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        thinks = variables.get("enable_thinking", True)
        return variables if thinks else variables | {"reasoning_effort": "none"}
