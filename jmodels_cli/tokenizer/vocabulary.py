"""The pieces of a model's vocabulary, and how to find its special tokens in a text."""

import re
import sys
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
from gguf import TokenType

from jmodels_cli.errors import JModelsError, well_formed
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer.unicode import is_word_character

MAX_TOKEN_BYTES = 4096
# Each length that a special token has costs a look-up at each place where one may start.
MAX_SPELLING = 256
# In a text of more characters than this, patterns that are slow to build repay their cost.
LONG_TEXT = 16384

# Text is made well formed as it enters, so a lone surrogate in it can only be ours.
_ESCAPE = "\ud800"
_ESCAPED = re.compile(_ESCAPE + "([0-9]{7})")
_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_SPACES += "".join(map(chr, range(0x2000, 0x200B)))
_RUN_OF_SPACES = re.compile(f"[{_SPACES}]+")


@dataclass(frozen=True)
class Edges:
    """The tokens that have each of tokenizer.json's rules on what stands beside them."""

    lstrip: Container[int] = ()  # These swallow the white space before them.
    rstrip: Container[int] = ()
    single_word: Container[int] = ()  # These are only text within a word.


NO_EDGES = Edges()


class SpecialTokens:
    """Finds the spellings of special tokens in a text. It looks them up by length, because Gemma
    has thousands, which would take too long to compile as one pattern."""

    def __init__(self, ids: dict[str, int], edges: Edges = NO_EDGES) -> None:
        self._edges = edges
        self._ids = {spelling: token for spelling, token in ids.items() if spelling}
        lengths: dict[str, set[int]] = {}
        for spelling in self._ids:
            if len(spelling) > MAX_SPELLING:
                raise JModelsError(
                    f"the model file has a special token of over {MAX_SPELLING} characters"
                )
            lengths.setdefault(spelling[:2], set()).add(len(spelling))
        self._lengths = {start: sorted(sizes, reverse=True) for start, sizes in lengths.items()}
        initials = "".join({start[0] for start in lengths})
        self._initial = re.compile(f"[{re.escape(initials)}]" if initials else "(?!)")

    def split(self, text: str, hidden: Container[int] = ()) -> Iterator[str | int]:
        """Yields the tokens that are spelled out, and the text between. The longest one wins, and
        none starts at a `hidden` place."""
        done = 0
        for start, spelling in self._matches(text):
            token = self._ids[spelling]
            end = start + len(spelling)
            if start < done or start in hidden:
                continue
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if token in self._edges.single_word and any(map(is_word_character, neighbours)):
                continue
            if before := text[done:start].rstrip(_SPACES if token in self._edges.lstrip else ""):
                yield before
            yield token
            spaces = token in self._edges.rstrip and _RUN_OF_SPACES.match(text, end)
            done = spaces.end() if spaces else end
        if done < len(text):
            yield text[done:]

    def escape(self, text: str) -> str:
        """Hides every spelling from `split`, by writing its first character as a code."""
        parts = []
        done = 0
        for start, spelling in self._matches(text):
            parts += [text[done:start], f"{_ESCAPE}{ord(spelling[0]):07}"]
            done = start + 1
        return "".join(parts) + text[done:]

    def _matches(self, text: str) -> Iterator[tuple[int, str]]:
        starts = self._likely_start if len(text) > LONG_TEXT else self._initial
        for match in starts.finditer(text):
            start = match.start()
            for size in (*self._lengths.get(text[start : start + 2], ()), 1):
                if (spelling := text[start : start + size]) in self._ids:
                    yield start, spelling
                    break

    @cached_property
    def _likely_start(self) -> re.Pattern[str]:
        """Matches wherever a spelling starts, and seldom elsewhere, even in a megabyte of `<|`. All
        spellings of one initial and length share a branch, with a character set at each place."""

        def rest(alike: Iterator[str]) -> str:
            places = list(zip(*alike, strict=True))[1:]
            return "".join(f"[{re.escape(''.join(set(place)))}]" for place in places)

        ordered = sorted(self._ids, key=lambda s: (s[0], len(s)))
        branches = []
        for initial, spellings in groupby(ordered, lambda spelling: spelling[0]):
            rests = "|".join(rest(alike) for _, alike in groupby(spellings, len))
            branches.append(f"{re.escape(initial)}(?={rests})")
        return re.compile("|".join(branches) or "(?!)")


def unescape(text: str) -> tuple[str, set[int]]:
    """Undoes `escape`, and returns the places that it hid. A template may have cut a code short,
    or made up one that is too large."""
    parts = []
    hidden = set()
    length = 0
    for index, part in enumerate(_ESCAPED.split(text)):
        if index % 2:
            part = chr(min(int(part), sys.maxunicode))
            hidden.add(length)
        parts.append(well_formed(part))
        length += len(parts[-1])
    return "".join(parts), hidden


# Files often declare only one of the tokens that end a turn, so these count by their spelling.
END_SPELLINGS = (
    b"</s>",
    b"<EOT>",
    b"<end_of_turn>",
    b"<end_of_utterance>",
    b"<eos>",
    b"<turn|>",
    b"<|call|>",
    b"<|content_model_end_sampling|>",
    b"<|end_of_text|>",
    b"<|endoftext|>",
    b"<|end|>",
    b"<|eom_id|>",
    b"<|eot_id|>",
    b"<|eot|>",
    b"<|im_end|>",
    b"<|return|>",
    b"<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>".encode(),
)
FILL_IN_SPELLINGS = (
    b"<file_sep>",
    b"<fim_pad>",
    b"<reponame>",
    b"<|file_sep|>",
    b"<|fim_pad|>",
    b"<|repo_name|>",
)

# These mark the prefix, the suffix and the middle, in files that do not declare them.
INFILL_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("[PREFIX]", "[SUFFIX]"),
)


class Vocabulary:
    """The bytes that spell each token, and the sets of tokens that have a special role."""

    def __init__(self, keys: Metadata) -> None:
        self._keys = keys
        self.pieces = keys.strings("tokens")
        if not self.pieces:
            raise JModelsError("the model file has no tokens")
        self.longest = max(map(len, self.pieces))
        if self.longest > MAX_TOKEN_BYTES:
            raise JModelsError(f"the model file has a token of over {MAX_TOKEN_BYTES} bytes")
        self.ids = dict(zip(self.pieces, range(len(self.pieces)), strict=True))
        self._types = keys.integers("token_type", len(self), TokenType.NORMAL)

        spelled = {self.ids[p] for p in END_SPELLINGS + FILL_IN_SPELLINGS if p in self.ids}
        if b"<|tool_response>" in self.ids:  # To Gemma 4, </s> is only a piece of HTML.
            spelled.discard(self.ids.get(b"</s>", -1))
        declared = {
            self.declared(role) for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
        }
        self.ends = spelled | {token for token in declared if token is not None}
        self.ends.update(self._listed("eos_token_ids"))
        if b"<|return|>" in self.ids and b"<|call|>" in self.ids:
            self.ends.discard(self.ids.get(b"<|end|>", -1))  # In Harmony it ends only a message.
        if b"<|start|>" in self.ids and b"<|eot|>" in self.ids:
            self.ends.discard(self.ids.get(b"<|eom|>", -1))  # So does this, for Muse Glimmer.
        # GGUF has no keys for these, so only files from `convert` have them.
        self.edges = Edges(*(set(self._listed(f"{rule}_token_ids")) for rule in vars(NO_EDGES)))
        self.suppressed = self._listed("suppress_tokens")  # These are never generated.
        self.control = spelled | self.of_type(TokenType.CONTROL) | self.of_type(TokenType.UNKNOWN)
        self.user_defined = self.of_type(TokenType.USER_DEFINED) - self.control
        # granite-docling's answer is markup, whose tags are control tokens.
        self.writes_tags = b"<doctag>" in self.ids
        self._unknown = self.declared("unknown")

    def __len__(self) -> int:
        return len(self.pieces)

    def declared(self, role: str, default: int | None = None) -> int | None:
        """Returns the token that has a role such as `bos`. Some files write -1 for none."""
        key = f"{role}_token_id"
        token = self._keys.integer(key, least=-1, most=1 << 32) if key in self._keys else default
        return token if token is not None and 0 <= token < len(self) else None

    def infill_marks(self) -> list[int]:
        """Returns the tokens for filling in the middle, or none if the model lacks them."""
        roles = ("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")
        declared = [list(map(self.declared, names)) for names in roles]
        spelled = [[self.ids.get(name.encode()) for name in names] for names in INFILL_SPELLINGS]
        marks = next((marks for marks in declared + spelled if None not in marks), [])
        return [token for token in marks if token is not None]

    def has_type(self, token: int, kind: TokenType) -> bool:
        # `item` avoids a NumPy scalar, whose comparison with an enum can swallow a Ctrl-C.
        return bool(self._types.item(token) == kind)

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.pieces[token].decode(errors="replace")

    def fallback(self, piece: bytes, text: str) -> int:
        """Returns the token for a piece of `text`, or else the token for what is unknown."""
        token = self.ids.get(piece, self._unknown)
        if token is None:
            raise JModelsError(f"the model's vocabulary has no token for part of {text[:40]!r}")
        return token

    def _listed(self, key: str) -> list[int]:
        tokens = self._keys.integers(key, None, default=0).tolist()
        return [token for token in tokens if 0 <= token < len(self)]

    def of_type(self, kind: TokenType) -> set[int]:
        return set(np.flatnonzero(self._types == kind).tolist())
