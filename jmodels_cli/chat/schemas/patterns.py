"""Regular expressions for llguidance: a schema's patterns, its formats, and ranges of numbers."""

import json
import re
from collections import deque
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import takewhile

import regex

from jmodels_cli.chat.json_schema import MAX_SECONDS, SchemaError

_HEX = "[0-9a-fA-F]"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"({_YEAR}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|([0-9]{{2}}{_LEAP}|{_LEAP}00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_DURATION = "P(#W|(#Y(#M(#D)?)?|#M(#D)?|#D)(@)?|@)".replace("@", "T(#H(#M(#S)?)?|#M(#S)?|#S)")
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAILBOX = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_MAILBOX}(\.{_MAILBOX})*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_IPV4 = rf"({_BYTE}\.){{3}}{_BYTE}"
_GROUP = f"{_HEX}{{1,4}}"
_IN_PATH = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_QUERY = rf"(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?"


def _ipv6() -> str:
    def groups(least: int, most: int) -> str:
        if not most:
            return ""
        run = f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}})"
        return run if least else f"{run}?"

    short = [f"{groups(count, count)}::{groups(0, 7 - count)}" for count in range(8)]
    return f"({'|'.join([groups(8, 8), *short, f'::(ffff:)?{_IPV4}'])})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_AUTHORITY = rf"//([\w.~:-]+@)?({_HOST}|\[{_ipv6()}\])(:[0-9]{{1,5}})?(/{_IN_PATH}*)*"
_PATH = f"{_IN_PATH}+(/{_IN_PATH}*)*"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|(/|///)?{_PATH}){_QUERY}"

# Each pattern allows the usual spellings of its format, and nothing that is not of the format.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION.replace("#", "[0-9]{1,9}"),
    "email": _EMAIL,
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    # The rest are Pydantic's.
    "base64": "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}(==|[a-zA-Z0-9+/]=))?",
    "fraction": "-?[0-9]{1,20}(/[1-9][0-9]{0,19})?",
    "ipvanyaddress": f"({_IPV4}|{_ipv6()})",
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}

_ESCAPE = (
    r"\\(?:[pPux]\{[^}]*\}|[pP]\w|U[0-9a-fA-F]{8}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[a-zA-Z]|.)"
)
_PIECES = re.compile(
    rf"{_ESCAPE}|\[(?:\[:\w+:\]|\\.|[^\]\\])*\]"
    r"|\(\?(?:P?<\w+>|[is]*:)?|(?:[*+?]|\{\d+,?\d*\})\??|.",
    re.DOTALL,
)
_IN_CLASS = re.compile(rf"\[:\w+:\]|{_ESCAPE}|.", re.DOTALL)
_COUNT = re.compile(r"[*+?]|\{(\d+),?\d*\}")
_ANY = r"[\x00-\U0010ffff]"
# In ECMA-262, which schemas follow, digits and word characters are ASCII.
_CLASSES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\s": r"\s",
    r"\S": r"\S",
}
_CONTROLS = dict(zip("0tnvfr", "\0\t\n\v\f\r", strict=True))
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
_ESCAPED_IN_JSON = ['"', "\\", "\x7f", *map(chr, range(32))]
_MOST_UNROLLED = 100_000


@dataclass
class _Term:
    """An anchor, a set of characters, or a group of alternatives."""

    body: "str | list[list[_Term]]"
    times: str = ""
    opener: str = "(?:"


@lru_cache(maxsize=1024)
def translated(pattern: str, is_json: bool = False) -> str:
    """Returns a regex for the whole of each text that `pattern` is found in. With `is_json`, it
    matches the text as `json.dumps` escapes it."""
    flags = ""
    if found := re.match(r"(\^?)\(\?([isu]+)\)", pattern):
        flags = found[2]
        pattern = found[1] + pattern[found.end() :]
    pieces = deque(_PIECES.findall(pattern))
    try:
        alternatives = _parsed(pieces, _ANY if "s" in flags else r"[^\n\r\u2028\u2029]")
        if pieces:
            raise ValueError("a bracket is not opened")
        if _unrolled(alternatives) > _MOST_UNROLLED:
            raise ValueError("it repeats too often")
        anything = _character(_ANY, is_json) + "*"
        text = _written(alternatives, anything, anything, is_json)
    except (ValueError, regex.error) as error:
        raise SchemaError(f"a JSON schema's pattern cannot be enforced: {error}") from None
    return f"(?i:{text})" if "i" in flags else f"(?:{text})"


def matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.fullmatch(translated(pattern), text, regex.V1, timeout=MAX_SECONDS))
    except (TimeoutError, regex.error) as error:
        raise SchemaError(f"a JSON schema's pattern cannot be enforced: {error}") from None


def _parsed(pieces: deque[str], dot: str) -> list[list[_Term]]:
    """Takes pieces up to a closing bracket, or to the end."""
    alternatives: list[list[_Term]] = [[]]
    while pieces and pieces[0] != ")":
        piece = pieces.popleft()
        piece = _ANCHORS.get(piece, piece)
        terms = alternatives[-1]
        if piece == "|":
            alternatives.append([])
        elif piece == "(?":
            raise ValueError("it looks ahead or behind, or sets flags")
        elif piece[0] == "(":
            flags = piece if piece.endswith(":") else ""
            inner = _parsed(pieces, _ANY if "s" in flags else dot)
            terms.append(_Term(inner, opener="(?i:" if "i" in flags else "(?:"))
            if not pieces:
                raise ValueError("a bracket is not closed")
            pieces.popleft()
        elif count := _COUNT.match(piece):
            if not terms or terms[-1].times:
                raise ValueError(f"{piece} repeats nothing")
            terms[-1].times = count[0]
        elif piece in ("^", "$"):
            terms.append(_Term(piece))
        elif piece[0] == "[":
            terms.append(_Term(_class(piece)))
        else:
            terms.append(_Term(dot if piece == "." else _single(piece)))
    return alternatives


def _single(piece: str) -> str:
    """Respells a character or an escape, so that both Rust's `regex` and Python's read it."""
    if piece in _CLASSES or piece.startswith((r"\p", r"\P", "[:")):
        return _CLASSES.get(piece, piece)
    if len(piece) == 1:
        code = ord(piece)
    elif piece[1] in "Uux":
        code = int(piece[2:].strip("{}"), 16)
    elif piece[1] == "c":
        code = ord(piece[-1]) % 32
    elif piece[1] in _CONTROLS or not piece[1].isalnum():
        code = ord(_CONTROLS.get(piece[1], piece[1]))
    else:
        raise ValueError(f"it has {piece}")
    if code < 128:
        return chr(code) if chr(code).isalnum() else rf"\x{code:02x}"
    return rf"\U{code:08x}"


def _class(piece: str) -> str:
    if piece == "[^]":
        return _ANY
    negation = "^" if piece.startswith("[^") else ""
    members = deque(_IN_CLASS.findall(piece[1 + len(negation) : -1]))
    if not members:
        raise ValueError("a class of characters is empty, or is not closed")
    text = ""
    while members:
        first = members.popleft()
        text += _single(first)
        if len(members) > 1 and members[0] == "-" and not {first, members[1]} & _CLASSES.keys():
            members.popleft()
            text += f"-{_single(members.popleft())}"
    return f"[{negation}{text}]"


def _unrolled(alternatives: list[list[_Term]]) -> int:
    """Counts the characters once repeats are written out, as Python's `regex` does to them."""
    total = 0
    for term in (term for terms in alternatives for term in terms):
        least = int("".join(takewhile(str.isdigit, term.times[1:])) or 1)
        total += max(least, 1) * (1 if isinstance(term.body, str) else _unrolled(term.body))
    return total


def _written(
    alternatives: list[list[_Term]], before: str | None, after: str | None, is_json: bool
) -> str:
    """`before` and `after` match the text around an alternative that has no anchor on that side.
    They are None where the group is not at that end of the pattern."""
    texts = []
    for terms in alternatives:
        head = before
        tail = after
        while head is not None and terms and terms[0] == _Term("^"):
            head = ""
            terms = terms[1:]
        while tail is not None and terms and terms[-1] == _Term("$"):
            tail = ""
            terms = terms[:-1]
        text = "" if terms else (head or "") + (tail or "")
        for index, term in enumerate(terms):
            left = head if index == 0 else None
            right = tail if index == len(terms) - 1 else None
            if term.body in ("^", "$"):
                raise ValueError(f"it has {term.body} in its middle")
            if isinstance(term.body, str):
                core = _character(term.body, is_json)
            elif term.times:
                core = f"{term.opener}{_written(term.body, None, None, is_json)})"
            else:
                core = f"{term.opener}{_written(term.body, left, right, is_json)})"
                left = right = None
            text += f"{left or ''}{core}{term.times}{right or ''}"
        texts.append(text)
    return "|".join(texts)


@lru_cache(maxsize=1024)
def _character(members: str, is_json: bool) -> str:
    matcher = regex.compile(members, regex.V1)
    if not is_json or not (special := list(filter(matcher.match, _ESCAPED_IN_JSON))):
        return members
    escapes = "|".join("".join(map(_single, json.dumps(each)[1:-1])) for each in special)
    return rf"(?:[{members}&&[^\x00-\x1f\x22\x5c\x7f]]|(?-i:{escapes}))"


@cache
def any_character(is_json: bool) -> str:
    return _character(_ANY, is_json)


def at_least(bound: int, places: int) -> str:
    """Matches the unsigned decimals that are no less than `bound / 10**places`. It may match texts
    that are no decimals too."""
    whole, fraction = divmod(bound, 10**places)
    width = len(str(whole))
    digits = f"{whole}.{fraction:0{places}}".rstrip("0.")
    options = [f"[0-9]{{{width + 1}}}"]
    # A number of the same width is larger from the first digit that differs.
    starts = [(digits[:at], int(d) + 1) for at, d in enumerate(digits) if d not in "9."]
    starts += [(digits[:-1], int(digits[-1]))] if digits else [("", 0)]
    for start, digit in starts:
        rest = max(0, width - len(start) - 1)
        digits = f"[0-9]{{{rest}}}" if rest else ""
        options.append(f"{re.escape(start)}[{digit}-9]{digits}")
    return f"(?:{'|'.join(options)})[0-9.]*"
