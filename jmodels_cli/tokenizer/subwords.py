"""The encoders' tokenizers, WordPiece and Unigram, as transformers has them.

Both normalize a text before they cut it. No rule reaches across a plain space, so each run between
two spaces is normalized by itself, which lets its tokens be remembered.
"""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from gguf import TokenType

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer.scheme import SPACE, Scheme
from jmodels_cli.tokenizer.unicode import bert_role, decomposed, graphemes, lower
from jmodels_cli.tokenizer.vocabulary import LONG_TEXT, Vocabulary

LONGEST_WORD = 100  # WordPiece takes a longer one for unknown.
LONGEST_PIECE = 64  # SentencePiece trains pieces of up to 16 characters.
UNKNOWN_PENALTY = 10

# Python's own white space includes four separators that Unicode's does not.
_WORDS = re.compile(rf"(?:[^\s{SPACE}]|[\x1c-\x1f])+")
_HAN = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    "\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


class _Subwords(Scheme):
    adds_bos = adds_space = frames = True
    _vocabulary: Vocabulary

    def decode(self, token: int) -> bytes:
        return self._vocabulary.pieces[token].replace(SPACE.encode(), b" ")

    def _words(self, text: str) -> Iterable[str]:
        if len(text) > LONG_TEXT:
            return (match[0] for match in re.finditer("[^ ]+", text))
        return text.split(" ")

    def _piece_ids(self) -> dict[str, int]:
        """Returns the tokens that text may become."""
        vocabulary = self._vocabulary
        unused = vocabulary.control | vocabulary.of_type(TokenType.UNUSED)
        return {p.decode(errors="replace"): t for p, t in vocabulary.ids.items() if t not in unused}

    def _unknown_token(self, default: int) -> int:
        if (token := self._vocabulary.declared("unknown", default)) is None:
            raise JModelsError("the model's vocabulary has no token for what is unknown")
        return token


class WordPiece(_Subwords):
    """GGUF calls this `bert`. A word takes the longest piece that fits, again and again."""

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.default_bos = vocabulary.declared("cls", 101)
        self.default_eos = vocabulary.declared("seperator", 102)  # GGUF spells it so.
        self._ids = self._piece_ids()
        self._unknown = self._unknown_token(100)
        self._lowers = keys.flag("normalizer.lowercase", True)
        self._strips_accents = keys.flag("normalizer.strip_accents", self._lowers)

    def _encode_word(self, word: str, most: float) -> list[int]:
        tokens: list[int] = []
        for part in self._parts(word):
            tokens += self._longest_first(SPACE + part)
            if len(tokens) > most:
                break
        return tokens

    def _parts(self, word: str) -> Iterator[str]:
        """Normalizes a word, and sets each mark of punctuation and each Han character apart."""
        if word.isascii() and word.isalnum():
            return iter([word.lower() if self._lowers else word])
        word = word.translate({ord(c): "" for c in set(word) if bert_role(c) == "invisible"})
        if self._strips_accents:
            word = decomposed(word)
        word = word.translate({ord(c): self._normalized(c) for c in set(word)})
        return (match[0] for match in re.finditer(r"\S+", word))

    def _normalized(self, character: str) -> str:
        role = bert_role(character)
        if role == "accent" and self._strips_accents:
            return ""
        if role == "punctuation" or _HAN.match(character):
            return f" {character} "
        return lower(character) if self._lowers else character

    def _longest_first(self, word: str) -> list[int]:
        tokens = []
        start = 0
        ids = self._ids
        while start < len(word) <= LONGEST_WORD + 1:
            end = len(word)
            while end > start and word[start:end] not in ids:
                end -= 1
            # GGUF marks the start of a word with a character that a text may have too.
            if end <= max(start, 1) or (start and word[start] == SPACE):
                break
            tokens.append(ids[word[start:end]])
            start = end
        return tokens if start == len(word) else [self._unknown]


class Unigram(_Subwords):
    """GGUF calls this `t5`. A word takes the pieces whose scores add up to the most."""

    default_bos = 0
    default_eos = 2

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids = self._piece_ids()
        self._unknown = self._unknown_token(3)
        self._longest = min(max(map(len, self._ids), default=1), LONGEST_PIECE)
        if not np.isfinite(stored := keys.floats("scores", len(vocabulary), 0)).all():
            raise JModelsError("the scores of the model's tokens are not finite")
        scores = stored.astype(np.float64)
        scores[self._unknown] = scores[list(self._ids.values())].min(initial=0) - UNKNOWN_PENALTY
        self._scores = scores.data
        self._lowers = keys.flag("normalizer.lowercase", False)
        table = keys.integers("precompiled_charsmap", None, default=0)
        self._character_map = _CharacterMap(table.astype(np.uint8).tobytes())

    def _encode_word(self, word: str, most: float) -> list[int]:
        """Only the start of a huge word matters, unless it is nearly all unknown or invisible."""
        enough = int(min(len(word), max(LONG_TEXT, 2 * most * self._longest)))
        tokens: list[int] = []
        for size in enough, len(word):
            start = lower(word[:size]) if self._lowers else word[:size]
            text = self._character_map.apply(start)
            tokens = [t for part in _WORDS.findall(text) for t in self._best_path(SPACE + part)]
            if len(tokens) > most or size == len(word):
                break
        return tokens

    def _best_path(self, word: str) -> list[int]:
        """This is Viterbi's algorithm. Among equal paths, the longest last piece wins."""
        best = [(0.0, 0, 0)] + [(-math.inf, 0, self._unknown)] * len(word)
        for start in range(len(word)):
            for end in range(start + 1, min(start + self._longest, len(word)) + 1):
                token = self._ids.get(word[start:end], self._unknown if end == start + 1 else None)
                if token is None:
                    continue
                total = best[start][0] + self._scores[token]
                if total > best[end][0]:
                    best[end] = total, start, token
        tokens: list[int] = []
        end = len(word)
        while end:
            _, end, token = best[end]
            if token != self._unknown or tokens[-1:] != [token]:  # A run of unknowns is one.
                tokens.append(token)
        return tokens[::-1]


class _CharacterMap:
    """SentencePiece's rules of normalization. They are the size of a trie, the trie as a double
    array of 32-bit units, and then the replacements, each of which ends in a zero."""

    def __init__(self, table: bytes) -> None:
        size = int.from_bytes(table[:4], "little")
        if size % 4 or size > max(len(table) - 4, 0):
            raise JModelsError("the model's precompiled_charsmap is damaged")
        self._units = np.frombuffer(table[4 : 4 + size], "<u4").astype(np.uint32).data
        self._replacements = table[4 + size :]

    def apply(self, text: str) -> str:
        """As in transformers, a short grapheme is replaced whole if any rule matches its start."""

        @cache
        def replaced(grapheme: str) -> str:
            data = grapheme.encode()
            if len(data) < 6 and (found := self._first_match(data)) is not None:
                return found
            return "".join(map(replaced, grapheme)) if len(grapheme) > 1 else grapheme

        return "".join(map(replaced, graphemes(text))) if self._units else text

    def _first_match(self, data: bytes) -> str | None:
        units = self._units
        at = _offset(units[0])
        for byte in data:
            at ^= byte
            if not byte or at >= len(units) or units[at] & 0x800000FF != byte:
                break
            is_leaf = units[at] & 0x100
            at ^= _offset(units[at])
            if is_leaf and at < len(units):
                start = units[at] & 0x7FFFFFFF
                replacement = self._replacements[start : start + LONGEST_PIECE].partition(b"\0")[0]
                return replacement.decode(errors="replace")
        return None


def _offset(unit: int) -> int:
    return unit >> 10 << (8 if unit & 0x200 else 0)
