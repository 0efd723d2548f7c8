"""Keeps the items of an array with `uniqueItems` apart, which no grammar can do.

A second matcher follows the reply byte by byte, in the same grammar with probes. They show where
items start and end, whatever the notation. A token is ruled out if it would end an item that has
come before, or would leave the item no other way to end.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from jmodels_cli.chat.grammar import Probe
from jmodels_cli.chat.json_schema import identity
from jmodels_cli.chat.scanner import MalformedError, Scanner, Values, parsed

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_AFTER_ITEM = b",]:"
_PUNCTUATION = re.compile(rb"[,\]}:]")
_NUMBER = re.compile(rb"-?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")
# Where more bytes than this may come, the reply is in free text, and has many ways to differ.
_FEW_BYTES = 24


class _Bytes:
    """A tokenizer for llguidance, with a token for each byte, each probe, and the end."""

    eos_token_id = max(Probe) + 1
    bos_token_id = None
    tokens = [bytes([byte]) for byte in range(256)]  # noqa: RUF012
    tokens += [b"\xff<%d>" % token for token in range(256, eos_token_id + 1)]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Bytes()))


def byte_matcher(grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher

    return LLMatcher(_byte_tokenizer(), grammar, log_level=0)


class Spellings:
    """A vocabulary in the order of its bytes, where the tokens with one prefix are neighbours."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.of_token = pieces
        self._tokens = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._pieces = [pieces[token] for token in self._tokens]
        self._before_punctuation = {
            piece[:end]
            for piece in pieces
            for mark in _PUNCTUATION.finditer(piece)
            for end in range(mark.end())
        }

    def _span(self, prefix: bytes) -> tuple[int, int]:
        # No text holds the byte 0xFF.
        return bisect_left(self._pieces, prefix), bisect_left(self._pieces, prefix + b"\xff")

    def has(self, prefix: bytes) -> bool:
        start, end = self._span(prefix)
        return start < end

    def starting_with(self, prefix: bytes) -> list[int]:
        return self._tokens[slice(*self._span(prefix))]

    def has_punctuation_after(self, prefix: bytes) -> bool:
        return prefix in self._before_punctuation


@dataclass(frozen=True)
class _Collection:
    """An array or object that is open."""

    item: bytes | None = None  # It is the text so far of an item that must differ.
    texts: tuple[bytes, ...] = ()  # These are the earlier items.
    plain_texts: tuple[bytes, ...] = ()  # They are the same, with each number in one spelling.
    values: frozenset[Hashable] = frozenset()


@dataclass(frozen=True)
class _Place:
    allowed: int  # It has a bit for each byte and probe that may come.
    open: tuple[_Collection, ...] = ()
    last_byte: int = 0

    def allows(self, token: int) -> bool:
        return bool(self.allowed >> token & 1)

    def next_bytes(self) -> list[int]:
        return [byte for byte in range(255) if self.allowed >> byte & 1]

    def repeating_bytes(self) -> set[int]:
        """Returns the bytes with which an item would go on as an earlier one did."""
        return {
            text[len(each.item)]
            for each in self.open
            for text in each.texts
            if each.item is not None and text.startswith(each.item) and text != each.item
        }

    def may_repeat(self) -> bool:
        if self.last_byte == ord(",") and self.open and self.open[-1].texts:
            return True
        for each in self.open:
            if each.item is not None and each.texts:
                plain = _plain(each.item)
                if any(text.startswith(each.item) for text in each.texts):
                    return True
                if any(text.startswith(plain) for text in each.plain_texts):
                    return True
        return False


class Repeats:
    def __init__(self, grammar: str, spellings: Spellings, quote: str) -> None:
        """`grammar` has probes. `quote` is the mark around strings in Gemma's notation."""
        self._matcher = byte_matcher(grammar)
        self._spellings = spellings
        self._quote = quote
        self._place = _Place(self._allowed())

    def advance(self, token: int) -> bool:
        """Takes a token, and says whether the items are still distinct."""
        for byte in self._spellings.of_token[token]:
            if (place := self._step(self._place, byte)) is None:
                return False
            self._place = place
        return True

    def forbidden(self) -> list[int]:
        return list(self._forbidden(self._place, b""))

    def _forbidden(self, place: _Place, prefix: bytes) -> Iterator[int]:
        """Yields those of the tokens that start with the prefix, which has led to `place`."""
        candidates = place.next_bytes()
        if len(candidates) > _FEW_BYTES:
            risky = {*place.repeating_bytes(), *b'"<'}
            candidates = [byte for byte in candidates if byte in risky]
        for byte in candidates:
            if not self._spellings.has(longer := prefix + bytes([byte])):
                continue
            if (after := self._step(place, byte)) is None:
                yield from self._spellings.starting_with(longer)
                continue
            is_risky = self._is_risky(after)
            if is_risky and not self._has_way_out(after):
                yield from self._spellings.starting_with(longer)
            elif is_risky or self._spellings.has_punctuation_after(longer):
                yield from self._forbidden(after, longer)
            self._matcher.rollback(1)

    def _is_risky(self, place: _Place) -> bool:
        return place.may_repeat() or (place.allows(Probe.END) and self._ended(place) is None)

    def _has_way_out(self, start: _Place) -> bool:
        """Searches for bytes that make each open item differ from the earlier ones."""

        def ways(place: _Place) -> tuple[_Place, list[int]]:
            # Bytes are tried from the list's end, and a zero last, as it seldom changes a number.
            repeating = {*place.repeating_bytes(), ord("0")}
            return place, sorted(place.next_bytes(), key=lambda byte: byte not in repeating)

        path = [ways(start)]
        while True:
            place, untried = path[-1]
            if not untried and len(path) == 1:
                return False
            if not untried:
                path.pop()
                self._matcher.rollback(1)
            elif (after := self._step(place, untried.pop())) is not None:
                if not self._is_risky(after):
                    self._matcher.rollback(len(path))
                    return True
                path.append(ways(after))

    def _step(self, place: _Place, byte: int) -> _Place | None:
        """Moves the matcher on by a byte, unless that would end an item that is a repeat."""
        collections = list(place.open)
        if place.allows(Probe.END) and byte in _AFTER_ITEM:
            if (ended := self._ended(place)) is None:
                return None
            collections[-1] = ended
        self._matcher.consume_token(byte)
        collections = [
            each if each.item is None else replace(each, item=each.item + bytes([byte]))
            for each in collections
        ]
        allowed = self._allowed()
        if allowed >> Probe.CLOSED & 1:
            collections.pop()
        if allowed >> Probe.OPENED & 1:
            collections.append(_Collection())
        if allowed >> Probe.START & 1:
            collections[-1] = replace(collections[-1], item=b"")
        return _Place(allowed, tuple(collections), byte)

    def _ended(self, place: _Place) -> _Collection | None:
        """Returns the innermost collection once its item has ended, or None for a repeat."""
        last = place.open[-1]
        text = last.item or b""
        value: Hashable = text
        with suppress(MalformedError):  # An item that is nested too deeply is told by its text.
            pieces: list[str] = []
            scanner = Scanner(f"{text.decode()},", ended=True)
            parsed(Values(scanner, self._quote).value(pieces.append))
            value = identity(json.loads("".join(pieces)))
        if value in last.values:
            return None
        plain_texts = (*last.plain_texts, _plain(text))
        return _Collection(None, (*last.texts, text), plain_texts, last.values | {value})

    def _allowed(self) -> int:
        return int.from_bytes(self._matcher.compute_bitmask(), "little")


def _plain(text: bytes) -> bytes:
    # Adding zero makes a negative zero positive.
    return _NUMBER.sub(lambda number: repr(float(number[0]) + 0).encode(), text)
