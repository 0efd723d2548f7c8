"""Takes the bytes of a model's tokens apart as they come: thinking, the answer and tool calls."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jmodels_cli.chat.tools import Call, ToolCall, Tools


class Cutter:
    """Passes streamed text on until the first of some marks, such as stop strings, appears."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks = marks
        self._longest = max(map(len, marks), default=0)
        self._held = ""
        self.rest: str | None = None  # This is the text from the mark on, once there is one.

    def push(self, text: str, last: bool = False) -> str:
        """Returns the text that is now certain, and holds back what may yet become a mark."""
        if self.rest is not None:
            return ""
        text = self._held + text
        # The mark that is complete first wins, so the result does not depend on the token split.
        found = [(at + len(mark), at) for mark in self._marks if (at := text.find(mark)) >= 0]
        if found:
            self.rest = text[min(found)[1] :]
            return text[: min(found)[1]]
        certain = len(text) if last else self._start_of_partial_mark(text)
        self._held = text[certain:]
        return text[:certain]

    def _start_of_partial_mark(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest), len(text)):
            if any(mark.startswith(text[start:]) for mark in self._marks):
                return start
        return len(text)


Part = tuple[Literal["reasoning", "text"], str]


@dataclass(frozen=True)
class Thinking:
    """The marks that a family of models puts around its thinking."""

    opener: str
    closer: str


THINKING_STYLES = Thinking("<think>", "</think>"), Thinking("<|channel>thought", "<channel|>")


@dataclass(frozen=True)
class Syntax:
    """What a prompt leads us to expect of the reply. The default is plain text."""

    strips_space: bool = False  # The tokenizer adds a space before a text, which is dropped.
    thinking: Thinking | None = None
    starts_thinking: bool = False  # The prompt ends with the opener.
    tools: Tools | None = None

    def marks(self) -> set[bytes]:
        """Returns the spellings that must reach the parser, even if they are control tokens."""
        marks = list(self.tools.format.tokens) if self.tools else []
        if self.thinking:
            marks += [self.thinking.opener.partition(">")[0] + ">", self.thinking.closer]
        return {mark.encode() for mark in marks}


class Reply:
    """Parses one reply, a token's bytes at a time."""

    def __init__(self, syntax: Syntax, stops: Sequence[str]) -> None:
        self._syntax, self._strips_space = syntax, syntax.strips_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.thinking = syntax.starts_thinking
        # The start of the reply is held here for as long as it may become the opener.
        self._opening: str | None = "" if syntax.thinking and not self.thinking else None
        self._skips_spaces = self.thinking
        self._thought = Cutter([syntax.thinking.closer] if syntax.thinking else [])
        self._prose = Cutter([syntax.tools.format.opener] if syntax.tools else [])
        self._has_prose = False
        self._calls: list[Call] = []
        self._answer = Cutter(stops)

    @property
    def stopped(self) -> bool:
        tools, calls = self._syntax.tools, self._prose.rest
        handed_over = tools and calls and tools.format.ending and tools.format.ending in calls
        return bool(handed_over) or self._answer.rest is not None

    def tool_calls(self, id_prefix: str) -> list[ToolCall]:
        return [
            {"id": f"{id_prefix}_{index}", "type": "function", "function": call}
            for index, call in enumerate(self._calls)
        ]

    def push(self, piece: bytes, last: bool = False) -> list[Part]:
        """Returns the parts that are now certain, in whole characters and with no stop string."""
        if self._strips_space and piece:
            piece, self._strips_space = piece.removeprefix(b" "), False
        text, thought = self._after_opener(self._decoder.decode(piece, last), last), ""
        if self.thinking and self._syntax.thinking:
            thought, text = self._thought.push(self._unpadded(text), last), ""
            if self._thought.rest is not None:
                text = self._thought.rest.removeprefix(self._syntax.thinking.closer)
                self.thinking, self._skips_spaces = False, True
        answer = self._answer.push(self._without_calls(self._unpadded(text), last), last)
        parts: list[Part] = [("reasoning", thought), ("text", answer)]
        return [part for part in parts if part[1]]

    def _after_opener(self, text: str, last: bool) -> str:
        if self._opening is None or not self._syntax.thinking:
            return text
        text, self._opening, opener = self._opening + text, None, self._syntax.thinking.opener
        if text.lstrip().startswith(opener):
            self.thinking = self._skips_spaces = True
            return text.lstrip().removeprefix(opener)
        if opener.startswith(text.lstrip()) and not last:
            self._opening, text = text, ""
        return text

    def _unpadded(self, text: str) -> str:
        """Drops the line breaks around the thinking, which a template puts back next turn."""
        if self._skips_spaces:
            text = text.lstrip()
            self._skips_spaces = not text
        return text

    def _without_calls(self, text: str, last: bool) -> str:
        """Holds text back from the first call to the end, and then returns what was no call."""
        tools = self._syntax.tools
        if not tools or (self._has_prose and tools.format.whole_reply):
            return text
        if self._prose.rest is None:
            text = self._prose.push(text, last)
            self._has_prose |= bool(text.strip())
        else:
            self._prose.rest, text = self._prose.rest + text, ""
        if self._prose.rest and self._has_prose and tools.format.whole_reply:
            return text + self._prose.rest
        if self._prose.rest and last:
            self._calls, others = tools.parse(self._prose.rest)
            text += others
        return text
