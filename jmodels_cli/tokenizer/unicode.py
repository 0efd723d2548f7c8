"""What tokenizers need to know of Unicode, from tables of our own.

Python's tables and those of `regex` grow with each release, and would change the tokens with them.
Ours are those of the `tokenizers` package, with which models are trained. Its patterns know Unicode
16, and its rules for BERT a much older version.
"""

import re
import sys
import unicodedata
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from itertools import groupby
from typing import Any

from jmodels_cli.tokenizer.unicode_tables import (
    BERT_ROLES,
    CATEGORIES,
    GRAPHEME_ROLES,
    LOWER_CASE,
    NFD_ROLES,
)

# Each has been in its category in every version of Unicode that `regex` may have.
_STAND_INS = {
    "Lu": "\N{LATIN CAPITAL LETTER AE}",
    "Ll": "\N{LATIN SMALL LETTER AE}",
    "Lt": "\N{LATIN CAPITAL LETTER D WITH SMALL LETTER Z}",
    "Lm": "\N{MODIFIER LETTER SMALL H}",
    "Lo": "\N{HEBREW LETTER ALEF}",
    "M": "\N{COMBINING ACUTE ACCENT}",
    "N": "\N{ARABIC-INDIC DIGIT ONE}",
    "P": "\N{INVERTED QUESTION MARK}",
    "S": "\N{POUND SIGN}",
    None: "\ue000",  # It is for private use.
}


class _Classes:
    """Says to which class of a table a character belongs. The table is parsed on first use."""

    def __init__(self, table: dict[str, str]) -> None:
        self._table = table
        self._names = [None, *table]

    def of(self, character: str) -> str | None:
        return self._names[self._indices[ord(character)]]

    @cached_property
    def _indices(self) -> bytearray:
        indices = bytearray(sys.maxunicode + 1)
        for index, entries in enumerate(self._table.values(), 1):
            for codes in map(_codes, entries.split()):
                indices[codes.start : codes.stop : codes.step] = bytes([index]) * len(codes)
        return indices


def _codes(entry: str) -> range:
    span, _, step = entry.partition("/")
    first, _, last = span.partition("-")
    return range(int(first, 16), int(last or first, 16) + 1, int(step or 1))


category = _Classes(CATEGORIES).of
bert_role = _Classes(BERT_ROLES).of
_nfd_role = _Classes(NFD_ROLES).of
_grapheme_role = _Classes(GRAPHEME_ROLES).of


def with_stand_ins(text: str) -> str:
    """Replaces each character that `regex` puts in another category than we do with one on which we
    agree. A pattern then cuts the text at the same places with every version of `regex`."""
    if text.isascii():
        return text
    changes = {ord(c): stand_in for c in set(text) if (stand_in := _stand_in(c))}
    return text.translate(changes) if changes else text


@lru_cache(1 << 14)
def _stand_in(character: str) -> str | None:
    match = _installed_categories().match(character)
    installed = match.lastgroup if match else None
    ours = category(character)
    if installed == ours:
        return None
    if ours is None and "\u0800" <= character <= "\u4e00":
        return "\N{WORD JOINER}"  # DeepSeek-V2's splitter names this range, assigned or not.
    return _STAND_INS[ours]


@cache
def _installed_categories() -> Any:
    import regex

    return regex.compile("|".join(rf"(?P<{name}>\p{{{name}}})" for name in CATEGORIES))


def lower(text: str) -> str:
    """Lowers each character by itself, so a final sigma becomes what any other does."""
    return text.lower() if text.isascii() else text.translate(_small_letters())


@cache
def _small_letters() -> dict[int, str]:
    letters = {0x130: "i\u0307"}  # The dotted capital I alone becomes two characters.
    for entry in LOWER_CASE.split():
        capitals, _, distance = entry.partition(":")
        letters |= {code: chr(code + int(distance, 16)) for code in _codes(capitals)}
    return letters


def decomposed(text: str) -> str:
    """Returns NFD. Python gets only the characters in our table, which all of its versions know,
    and Unicode never changes how a character is normalized."""
    changing = {character for character in set(text) if _nfd_role(character)}
    return "".join(
        unicodedata.normalize("NFD", "".join(run)) if changes else "".join(run)
        for changes, run in groupby(text, changing.__contains__)
    )


# These scripts have letters that compose, and are newer than the table.
_NEWER_SCRIPTS = re.compile(
    "[\U000105c0-\U000105ff\U00011380-\U000113ff\U00011900-\U0001195f\U00016100-\U0001613f"
    "\U00016d40-\U00016d7f]"
)


def composed(text: str) -> str:
    """Returns NFC. Python gets only what all of its versions normalize as our table does."""
    if text.isascii():
        return text
    newer = set(filter(_is_newer_than_table, set(text)))
    return "".join(
        "".join(run) if is_newer else unicodedata.normalize("NFC", "".join(run))
        for is_newer, run in groupby(text, newer.__contains__)
    )


def _is_newer_than_table(character: str) -> bool:
    changes = unicodedata.combining(character) or not unicodedata.is_normalized("NFD", character)
    return bool(changes or _NEWER_SCRIPTS.match(character)) and not _nfd_role(character)


def is_word_character(character: str) -> bool:
    kind = category(character) or " "
    return kind[0] in "LM" or character == "_" or (kind == "N" and character.isdecimal())


def graphemes(text: str) -> Iterator[str]:
    """Yields each character with its marks. The rules for Hangul, conjuncts, flags and emoji are
    left out, since SentencePiece's rules apply to no grapheme as long as those make."""
    start = 0
    previous = None
    for at, role in enumerate(map(_grapheme_role, text)):
        if "control" in (previous, role):
            joins = text[at - 1 : at + 1] == "\r\n"
        else:
            joins = role == "extend" or previous == "prepend"
        if at and not joins:
            yield text[start:at]
            start = at
        previous = role
    if text:
        yield text[start:]
