"""Parses text that is still arriving.

A parser is a generator that yields whenever it needs more text, so it reads like one that has the
whole. It never decides on text that could still change its mind, and so its result does not depend
on where the tokens were cut.
"""

import json
import re
import sys
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Write = Callable[[str], object]

MAX_DEPTH = 64
_SPACES = re.compile(r"\s*")
_BARE_KEY = re.compile(r"[^:,{}\[\]]*")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.A)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_QUOTES = '"""', "'''", '"', "'"
_ESCAPES = dict(zip("bfnrt\\/\"'", "\b\f\n\r\t\\/\"'", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class MalformedError(Exception):
    """The text is not what the parser was looking for."""


def discard(piece: str) -> None:
    """Is the `Write` for text that is only skipped."""


class Scanner:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        self.at = 0
        self.ended = ended

    def sees(self, *marks: str) -> Parsing[str]:
        """Returns the first of the marks that comes next, or else an empty string."""
        for mark in marks:
            while not self.text.startswith(mark, self.at):
                if self.ended or not mark.startswith(self.text[self.at : self.at + len(mark)]):
                    break
                yield
            else:
                return mark
        return ""

    def take(self, *marks: str) -> Parsing[str]:
        """Does as `sees` does, and moves past the mark."""
        mark = yield from self.sees(*marks)
        self.at += len(mark)
        return mark

    def take_spaced(self, *marks: str) -> Parsing[str]:
        yield from self.skip_spaces()
        return (yield from self.take(*marks))

    def expect(self, *marks: str) -> Parsing[str]:
        if not (mark := (yield from self.take_spaced(*marks))):
            raise MalformedError
        return mark

    def characters(self, count: int) -> Parsing[str]:
        while len(self.text) < self.at + count:
            if self.ended:
                raise MalformedError
            yield
        self.at += count
        return self.text[self.at - count : self.at]

    def run(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """Takes the longest run of a pattern that repeats one set of characters."""
        start = self.at
        while match := pattern.match(self.text, self.at):
            self.at = match.end()
            if self.ended or self.at < len(self.text):
                break
            yield
        return self.text[start : self.at]

    def skip_spaces(self) -> Parsing[str]:
        return self.run(_SPACES)

    def until(self, marks: tuple[str, ...], write: Write = discard) -> Parsing[str]:
        """Writes the text up to the first of the marks, and returns that mark without taking it.
        It returns an empty string if the text ends first."""
        while True:
            found = _any_of(marks).search(self.text, self.at)
            end = found.start() if found else len(self.text)
            certain = end if self.ended else partial_mark(self.text, marks, self.at)
            if (stop := min(end, certain)) > self.at:
                piece = self.text[self.at : stop]
                self.at = stop
                write(piece)
            if self.ended or (found and end <= certain):
                return found[0] if found else ""
            yield


@cache
def _any_of(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, marks)) or "(?!)")


def partial_mark(text: str, marks: Sequence[str], start: int = 0) -> int:
    """Returns the place from which the rest of the text could grow into one of the marks."""
    for at in range(max(start, len(text) - max(map(len, marks), default=0)), len(text)):
        rest = text[at:]
        if any(mark.startswith(rest) and mark != rest for mark in marks):
            return at
    return len(text)


def parsed(parser: Parsing[T]) -> T:
    """Runs a parser on a text that has ended."""
    try:
        next(parser)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("only a text that has not ended makes a parser wait")


def escaped(text: str) -> str:
    """Returns a piece of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Values:
    """Reads values in JSON or in Python's notation, and writes them as JSON while they arrive.

    With a `quote` it reads Gemma's notation too, in which keys are bare, and strings stand
    unescaped between two such quotes.
    """

    def __init__(self, scanner: Scanner, quote: str = "") -> None:
        self._scanner = scanner
        self._raw_quote = quote
        self.quotes = (quote, *_QUOTES) if quote else _QUOTES

    def value(self, write: Write, depth: int = 0) -> Parsing[None]:
        scanner = self._scanner
        yield from scanner.skip_spaces()
        if (yield from scanner.sees(*self.quotes)):
            write('"')
            yield from self._string(lambda piece: write(escaped(piece)))
            write('"')
        elif bracket := (yield from scanner.take("{", "[", "(")):
            if depth == MAX_DEPTH:
                raise MalformedError
            is_object = bracket == "{"
            is_first = True
            write("{" if is_object else "[")
            while (yield from self.has_item({"{": "}", "[": "]", "(": ")"}[bracket], is_first)):
                key = f'"{escaped((yield from self.key()))}": ' if is_object else ""
                write(key if is_first else f", {key}")
                yield from self.value(write, depth + 1)
                is_first = False
            write("}" if is_object else "]")
        else:
            write(_scalar((yield from scanner.run(_WORD))))

    def has_item(self, closer: str, is_first: bool) -> Parsing[bool]:
        """Moves to the next item of a list, or else past its closer. A last comma is allowed."""
        if not is_first and (yield from self._scanner.expect(",", closer)) == closer:
            return False
        return not (yield from self._scanner.take_spaced(closer))

    def key(self) -> Parsing[str]:
        """Reads a key and its colon."""
        if self._raw_quote and not (yield from self._scanner.sees(*self.quotes)):
            key = (yield from self._scanner.run(_BARE_KEY)).rstrip()
        else:
            key = yield from self.text()
        yield from self._scanner.expect(":")
        return key

    def text(self) -> Parsing[str]:
        """Reads a whole string."""
        pieces: list[str] = []
        yield from self._string(pieces.append)
        return "".join(pieces)

    def _string(self, write: Write) -> Parsing[None]:
        scanner = self._scanner
        quote = yield from scanner.expect(*self.quotes)
        while mark := (
            yield from scanner.until((quote,) if quote == self._raw_quote else (quote, "\\"), write)
        ):
            scanner.at += len(mark)
            if mark == "\\":
                write((yield from self._escape()))
            elif mark != self._raw_quote or (yield from self._value_ends()):
                return
            else:
                write(mark)
        raise MalformedError

    def _value_ends(self) -> Parsing[bool]:
        """Gemma's strings have no escapes, so only what follows a quote shows that it ends one."""
        start = self._scanner.at
        follower = yield from self._scanner.take_spaced(",", ":", "}", "]")
        self._scanner.at = start
        return bool(follower)

    def _escape(self) -> Parsing[str]:
        letter = yield from self._scanner.characters(1)
        if letter not in _HEX_DIGITS:
            return _ESCAPES.get(letter, f"\\{letter}")
        digits = yield from self._scanner.characters(_HEX_DIGITS[letter])
        try:
            text = chr(int(digits, 16))
            if "\ud800" <= text < "\udc00" and (yield from self._scanner.take("\\u")):
                text += chr(int((yield from self._scanner.characters(4)), 16))
        except (OverflowError, ValueError):
            raise MalformedError from None
        # This joins a surrogate pair, and replaces half of one, which no client could send back.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _scalar(word: str) -> str:
    word = _CONSTANTS.get(word, word)
    if word in _CONSTANTS.values():
        return word
    if not _NUMBER.fullmatch(word):
        raise MalformedError
    # Most readers of JSON would take a number past this bound for infinity, or refuse it.
    if abs(number := float(word)) > sys.float_info.max:
        return repr(sys.float_info.max if number > 0 else -sys.float_info.max)
    return json.dumps(json.loads(word))
