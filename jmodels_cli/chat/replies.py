"""Takes the bytes of a model's tokens apart as they come: thinking, the answer and tool calls."""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from jmodels_cli.chat.calls import Call, Calls, TooManyCallsError
from jmodels_cli.chat.calls import Part as Part
from jmodels_cli.chat.family import Envelope, Kind, Thinking
from jmodels_cli.chat.forms import GENERIC, RESULT_TAGS
from jmodels_cli.chat.scanner import MalformedError, Parsing, Scanner, Write, partial_mark
from jmodels_cli.chat.tools import ToolCall, Tools

# Decoded text never holds a surrogate, so these can stand for control tokens among stop strings.
_STAND_INS = [chr(code) for code in range(0xD800, 0xE000)]
_STAND_IN = re.compile("[\ud800-\udfff]")


class StopStrings:
    """Passes the answer on until a stop string appears. One may hold control tokens' spellings,
    and then matches those tokens, although they print nothing."""

    def __init__(self, stops: Sequence[str], spellings: Iterable[str]) -> None:
        self.stand_ins = dict(zip(spellings, _STAND_INS, strict=False))
        self._stops = {stop: stop for stop in stops}
        for stop in stops:
            variant = stop
            for spelling, stand_in in self.stand_ins.items():
                variant = variant.replace(spelling, stand_in)
            self._stops[variant] = stop
        self._held = ""
        self.found: str | None = None
        self.is_armed = True

    def push(self, text: str, last: bool = False) -> str:
        """Returns the text that is now certain, and holds back what may yet become a stop."""
        if self.found is not None:
            return ""
        text = self._held + text
        stops = list(self._stops) if self.is_armed else []
        # The stop that is complete first wins, so the result does not depend on the token split.
        if found := [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]:
            _, certain, stop = min(found)
            self.found = self._stops[stop]
        else:
            certain = len(text) if last else partial_mark(text, stops)
        self._held = text[certain:]
        return _STAND_IN.sub("", text[:certain])


@dataclass(frozen=True)
class Syntax:
    """What a prompt leads us to expect of the reply. The default is plain text."""

    strips_space: bool = False  # The tokenizer adds a space before a text, which is dropped.
    thinking: Thinking | None = None
    starts_thinking: bool = False  # The prompt ends within the thinking.
    tools: Tools | None = None
    may_think: bool = False  # Even under a grammar, the reply may begin by opening its thinking.
    thinking_budget: int | None = None  # After this many tokens, the thinking is closed.
    continues: bool = False  # The prompt holds the start of the reply.
    ends: frozenset[int] = frozenset()  # The template ends turns with these tokens.
    salt: str = ""  # It makes the ids of this reply's calls differ from those of any other.

    @property
    def answer_has_space(self) -> bool:
        """Says whether the tokens of the answer begin with a space that its text lacks."""
        return self.strips_space and not self.starts_thinking

    def marks(self) -> set[bytes]:
        """Returns the spellings that must reach the parser, even if they are control tokens."""
        marks = list(self.tools.form.tokens) if self.tools else []
        if self.thinking:
            marks += self.thinking.tokens
        return {mark.encode() for mark in marks}


class Reply:
    """Parses one reply, a token's bytes at a time. If the answer `is_constrained`, no mark within
    it means anything. `spellings` are those of the control tokens that the stop strings hold."""

    def __init__(
        self,
        syntax: Syntax,
        stops: Sequence[str],
        spellings: Iterable[str] = (),
        is_constrained: bool = False,
    ) -> None:
        self._syntax = syntax
        self._strips_space = syntax.strips_space
        self._is_constrained = is_constrained
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._scanner = Scanner()
        self._parts = list[Part]()
        schemas = syntax.tools.schemas if syntax.tools else {}
        self._calls = Calls(self._scanner, self._parts, schemas, syntax.salt)
        self._calls.most = syntax.tools.most_calls if syntax.tools else None
        self._stops = StopStrings(stops, spellings)
        self.thinking = syntax.starts_thinking
        self.call_start: int | None = None  # This is where the opener that is being read begins.
        self._broken_until = 0  # The last call that broke was read as far as this.
        self._has_handed_over = False
        self._was_cut_short = False
        self._has_thought = False
        self._is_in_header = False
        envelope = syntax.thinking and syntax.thinking.envelope
        self._parser = self._read_messages(envelope) if envelope else self._read()

    @property
    def stopped(self) -> bool:
        return self._has_handed_over or self._stops.found is not None

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def calls(self) -> list[Call]:
        """Lists the calls that parts have announced, of which some may never become whole."""
        return self._calls.begun

    def arm_stops(self, is_armed: bool) -> None:
        self._stops.is_armed = is_armed

    def call_text(self) -> str:
        return self._scanner.text[self.call_start :]

    def tool_calls(self) -> list[ToolCall]:
        return [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.loads(call.arguments)},
            }
            for call in self._calls.whole()
        ]

    def push(self, piece: bytes, last: bool = False, is_cut_short: bool = False) -> list[Part]:
        """Returns the parts that are now certain, in whole characters and with no stop string."""
        if self._strips_space and piece:
            piece = piece.removeprefix(b" ")
            self._strips_space = False
        self._scanner.ended = last
        self._was_cut_short = is_cut_short
        return self._parse(self._decoder.decode(piece, last))

    def push_control(self, spelling: str) -> list[Part]:
        """Takes a control token, which matters only if it is part of a stop string."""
        is_in_answer = not (self.thinking or self._is_in_header) and self.call_start is None
        if not is_in_answer or spelling not in self._stops.stand_ins:
            return []
        return self._parse(self._stops.stand_ins[spelling])

    def _parse(self, text: str) -> list[Part]:
        self._scanner.text += text
        if not self.stopped:
            next(self._parser, None)
        if self._scanner.ended:
            self._parts.append(("text", self._stops.push("", last=True)))
        parts: list[Part] = []
        for kind, alike in groupby(filter(lambda part: part[1], self._parts), lambda part: part[0]):
            parts.append((kind, "".join(piece for _, piece in alike)))
        self._parts.clear()
        return parts

    def _write_thought(self, text: str) -> None:
        self._parts.append(("reasoning", text))

    def _write_text(self, text: str) -> None:
        self._parts.append(("text", self._stops.push(text)))

    def _read(self) -> Parsing[None]:
        scanner = self._scanner
        style = self._syntax.thinking
        if style and not self.thinking and not self._syntax.continues:
            self.thinking = bool((yield from scanner.take_spaced(style.opening)))
            if not self.thinking:  # The spaces that were skipped belong to the answer.
                scanner.at = 0
        try:
            if self.thinking:
                yield from self._read_thinking(self._syntax.continues)
            yield from self._read_answer()
        except TooManyCallsError:
            self._has_handed_over = True

    def _read_messages(self, envelope: Envelope) -> Parsing[None]:
        """Reads one message after another, until the turn is over."""
        scanner = self._scanner
        ends = envelope.end, *envelope.other_ends
        kind: Kind | None = None
        if self.thinking or self._syntax.continues:
            kind = "reasoning" if self.thinking else "answer"
        filled: set[Write] = set()  # A blank line parts two messages that go to the same writer.
        while not (self.stopped or (scanner.ended and scanner.at == len(scanner.text))):
            if kind is None:
                kind = yield from self._read_header_or_call(envelope)
            self.thinking = kind == "reasoning"
            write = self._write_thought if self.thinking else self._write_text
            if kind != "call":
                if write in filled and (yield from self._has_text_before(ends)):
                    write("\n\n")
                start = scanner.at
                is_constrained = self._is_constrained and kind == "answer"
                if not (yield from scanner.until(() if is_constrained else ends, write)):
                    return
                if scanner.at > start:
                    filled.add(write)
            self._has_handed_over |= kind in envelope.final_kinds
            if not self._has_handed_over:
                yield from scanner.take(envelope.end)
            self.thinking = False
            kind = None

    def _has_text_before(self, ends: tuple[str, ...]) -> Parsing[bool]:
        scanner = self._scanner
        return not (yield from scanner.sees(*ends)) and scanner.at < len(scanner.text)

    def _read_header_or_call(self, envelope: Envelope) -> Parsing[Kind]:
        """Text that has no header is taken for the answer, and a broken call is shown as text."""
        scanner = self._scanner
        tools = self._syntax.tools
        start = scanner.at
        has_header = yield from scanner.take_spaced(*envelope.header_starts)
        scanner.at = start
        if not has_header:
            return "answer"
        self._is_in_header = True
        yield from scanner.until(envelope.header_ends)
        self._is_in_header = False
        yield from scanner.take(*envelope.header_ends)
        body = scanner.at
        kind = envelope.kind_of(scanner.text[start:body], tools.schemas if tools else None)
        if kind == "call":
            scanner.at = start
            try:
                if not (yield from self._read_calls()):
                    kind = "preamble"
                    scanner.at = body
            except TooManyCallsError:
                self._has_handed_over = True
        return kind

    def _read_thinking(self, continues: bool = False) -> Parsing[None]:
        """Drops the line breaks around the thinking, which a template puts back next turn."""
        scanner = self._scanner
        style = self._syntax.thinking
        tools = self._syntax.tools
        assert style
        openers = tools.form.openers if tools else ()
        self.thinking = self._has_thought = True
        if not continues:
            yield from scanner.skip_spaces()
        if (yield from scanner.until((style.closer, *openers), self._write_thought)) in openers:
            # Within thinking, a call's opener counts only if the thinking is never closed.
            start = scanner.at
            is_closed = yield from scanner.until((style.closer,))
            if not is_closed and not self._was_cut_short:
                scanner.at = self._start_of_last_calls(start, openers)
            self._write_thought(scanner.text[start : scanner.at])
        if (yield from scanner.take(style.closer)) or scanner.at < len(scanner.text):
            self.thinking = False
            yield from scanner.skip_spaces()

    def _start_of_last_calls(self, start: int, openers: tuple[str, ...]) -> int:
        """Returns the first place from which the reply holds nothing but calls."""
        text = self._scanner.text
        for found in re.compile("|".join(map(re.escape, openers))).finditer(text, start):
            trial = Reply(Syntax(tools=self._syntax.tools), [])
            parts = trial.push(text[found.start() :].encode(), last=True)
            if trial.calls and all(kind != "text" for kind, _ in parts):
                return found.start()
        return len(text)

    def _read_answer(self) -> Parsing[None]:
        scanner = self._scanner
        style = self._syntax.thinking
        tools = self._syntax.tools
        openers = (tools.form.opener, *tools.form.other_openers) if tools else ()
        marks: tuple[str, ...] = (style.opener, style.closer) if style and style.label else ()
        marks += style.answer_tags if style and self._has_thought else ()
        if tools and not (self._syntax.continues and tools.form.is_bare):
            start = scanner.at
            yield from scanner.skip_spaces()
            if not ((yield from scanner.sees(*openers)) and (yield from self._read_calls())):
                scanner.at = start
                yield from self._skip_opener(openers)
            if not tools.form.is_bare:
                marks += (*openers, tools.form.ending) if tools.form.ending else openers
            # A small model may copy these into its answer, and its user has never seen them.
            marks += RESULT_TAGS if tools.form is GENERIC else ()
        while mark := (
            yield from scanner.until(() if self._is_constrained else marks, self._write_text)
        ):
            if self.stopped:
                return
            if mark in openers:
                if not (yield from self._read_calls()):
                    yield from self._skip_opener(openers)
            elif tools and mark == tools.form.ending:
                self._has_handed_over = True
                return
            else:
                scanner.at += len(mark)
                if style and mark == style.opener and (yield from scanner.take(style.label)):
                    yield from self._read_thinking()

    def _skip_opener(self, openers: tuple[str, ...]) -> Parsing[None]:
        """Writes an opener that began no call as the text that it is."""
        start = self._scanner.at
        if (yield from self._scanner.take_spaced(*map(str.lstrip, openers))):
            self._write_text(self._scanner.text[start : self._scanner.at])
        else:
            self._scanner.at = start

    def _read_calls(self) -> Parsing[bool]:
        """Reads calls up to the next text, and says whether there were any."""
        scanner = self._scanner
        calls = self._calls
        tools = self._syntax.tools
        assert tools
        if scanner.at < self._broken_until:  # An opener within a broken call is a quotation.
            return False
        first = calls.settled = scanner.at
        try:
            while True:
                self.call_start = scanner.at
                yield from tools.form.read(calls)
                calls.settled = scanner.at
                yield from scanner.take_spaced(tools.form.closer.lstrip("]\n"))
                yield from scanner.skip_spaces()
                calls.settled = scanner.at
                if not (yield from scanner.sees(*tools.form.openers)):
                    break
        except MalformedError:
            self._broken_until = scanner.at
        calls.give_up()
        self.call_start = None
        return scanner.at > first
