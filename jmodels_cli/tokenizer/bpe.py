"""The three kinds of byte-pair encoding that GGUF files use.

Each cuts a text into words, spells a word as single characters, and merges neighbours by rank. They
differ in where the words end, where the ranks come from, and how they spell unusual bytes.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import accumulate, pairwise
from typing import Any

from gguf import TokenType

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer.scheme import SPACE, Scheme
from jmodels_cli.tokenizer.unicode import with_stand_ins
from jmodels_cli.tokenizer.vocabulary import LONG_TEXT, Vocabulary

# A longer word is merged this many characters at a time.
CHUNK = 2048


class Merging(Scheme):
    """What the three kinds share."""

    @abstractmethod
    def _rank(self, left: bytes, right: bytes) -> float | None:
        """Returns the rank of a merge, or None if the two never merge."""

    def _pieces(self, word: str, most: float) -> list[bytes]:
        """Merges a word chunk by chunk, so that a huge one can be given up early.

        The result is that of merging it whole. Each chunk is merged together with the last pieces
        before it. If the first of those comes out unchanged, no merge could have reached further
        back; otherwise more of them are taken.
        """
        pieces = _merge(word[:CHUNK], self._rank)
        known: dict[str, list[bytes]] = {}  # The chunks of a long run are all alike.
        for start in range(CHUNK, len(word), CHUNK):
            if len(pieces) > most:
                break
            overlap = 2
            while True:
                text = b"".join(pieces[-overlap:]).decode() + word[start : start + CHUNK]
                if text not in known:
                    known[text] = _merge(text, self._rank)
                if overlap >= len(pieces) or known[text][0] == pieces[-overlap]:
                    break
                overlap *= 2
            pieces[-overlap:] = known[text]
        return pieces


def _merge(text: str, rank_of: Callable[[bytes, bytes], float | None]) -> list[bytes]:
    """Joins neighbours, lowest rank first and leftmost among equals, until no pair has a rank.
    A heap over a linked list keeps the time nearly linear."""
    symbols = [character.encode() for character in text]
    end = len(symbols)
    before = list(range(-1, end))
    after = list(range(1, end + 1))
    heap = [
        (rank, left, len(symbols[left]) + len(symbols[left + 1]))
        for left in range(end - 1)
        if (rank := rank_of(symbols[left], symbols[left + 1])) is not None
    ]
    heapify(heap)
    while heap:
        _, left, size = heappop(heap)
        right = after[left]
        # Symbols only grow or vanish, so an entry is current if its size still adds up.
        if not symbols[left] or right == end or len(symbols[left]) + len(symbols[right]) != size:
            continue
        symbols[left] += symbols[right]
        symbols[right] = b""
        after[left] = after[right]
        before[after[right]] = left
        for first, second in (before[left], left), (left, after[left]):
            if first >= 0 and second < end:
                rank = rank_of(symbols[first], symbols[second])
                if rank is not None:
                    heappush(heap, (rank, first, len(symbols[first]) + len(symbols[second])))
    return [symbol for symbol in symbols if symbol]


def _cut(pattern: Any, texts: Iterable[str]) -> Iterator[str]:
    """Yields both the matches of a pattern and what lies between them."""
    for text in texts:
        done = 0
        for match in pattern.finditer(text):
            start, end = match.span()
            if start > done:
                yield text[done:start]
            if end > start:
                yield text[start:end]
            done = end
        if done < len(text):
            yield text[done:]


def _merge_ranks(keys: Metadata) -> dict[bytes, int]:
    merges = keys.strings("merges")
    return dict(zip(merges, range(len(merges)), strict=True))


BYTE_PIECE = re.compile(rb"<0x([0-9A-F]{2})>")
_LINE_BREAKS = re.compile(r"\n+")


class SentencePiece(Merging):
    """GGUF calls this `llama`. Pieces merge by score, and unknown characters become bytes."""

    adds_bos = True
    default_bos: int | None = 1
    default_eos: int | None = 2

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ranks = (-keys.floats("scores", len(vocabulary), 0)).data
        self.adds_space = keys.flag("add_space_prefix", True)

    def decode(self, token: int) -> bytes:
        piece = self._vocabulary.pieces[token]
        is_byte = self._vocabulary.has_type(token, TokenType.BYTE)
        if is_byte and (byte := BYTE_PIECE.fullmatch(piece)):
            return bytes([int(byte[1], 16)])
        return piece.replace(SPACE.encode(), b" ")

    def _words(self, text: str) -> Iterable[str]:
        whole = [text.replace(" ", SPACE)]
        return _cut(self._word_starts, whole) if len(text) > LONG_TEXT else whole

    @cached_property
    def _word_starts(self) -> re.Pattern[str]:
        """Matches before the spaces that no merge can join to the character before them. Cutting
        there changes no token, and lets a long text merge each of its words only once."""
        joined = b"\n".join(self._merged_pieces()).decode(errors="replace")
        joinable = "".join(set(re.findall(f"(?=(.){SPACE})", joined, re.DOTALL)))
        return re.compile(f"(?<![{re.escape(joinable)}{SPACE}])(?={SPACE})")

    def _merged_pieces(self) -> Iterable[bytes]:
        return self._vocabulary.pieces

    def _encode_word(self, word: str, most: float) -> list[int]:
        ids = self._vocabulary.ids
        tokens = []
        for piece in self._pieces(word, most):
            if piece in ids:
                tokens.append(ids[piece])
            else:
                tokens += [self._vocabulary.fallback(b"<0x%02X>" % byte, word) for byte in piece]
        return tokens

    def _rank(self, left: bytes, right: bytes) -> float | None:
        token = self._vocabulary.ids.get(left + right)
        return None if token is None or token in self._vocabulary.control else self._ranks[token]


class RankedPieces(SentencePiece):
    """GGUF calls this `gemma4`. It has SentencePiece's spelling, but a list of merges in place of
    scores, and its words end at line breaks."""

    default_bos = default_eos = None

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._merges = _merge_ranks(keys)

    def _words(self, text: str) -> Iterable[str]:
        for line in _cut(_LINE_BREAKS, [text]):
            yield from super()._words(line)

    def _merged_pieces(self) -> Iterable[bytes]:
        return (merge.replace(b" ", b"") for merge in self._merges)

    def _encode_word(self, word: str, most: float) -> list[int]:
        whole = self._vocabulary.ids.get(word.encode()) if word[0] == "\n" else None
        return super()._encode_word(word, most) if whole is None else [whole]

    def _rank(self, left: bytes, right: bytes) -> float | None:
        return self._merges.get(left + b" " + right)


@dataclass(frozen=True)
class Splitter:
    """How a family of byte-level models cuts a text into words. GGUF calls it a pre-tokenizer."""

    patterns: tuple[str, ...]  # Each cuts the words that the one before it left.
    whole_words: bool = False  # A word that is in the vocabulary is a token without any merges.
    adds_bos: bool = False


# Patterns are spelled as in each family's tokenizer.json, by which `convert` recognizes them.
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOL = r"[^\s\p{L}\p{N}]"
_THREE_DIGITS = r"\p{N}{1,3}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def _plain_words(letter: str, symbol: str, number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{number}| ?{symbol}+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, number: str) -> str:
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{number}"
        rf"| ?{_SYMBOL}+[\r\n/]*|{_SPACES}"
    )


_LLAMA3_WORDS = _plain_words(r"\p{L}", _SYMBOL, _THREE_DIGITS)
_LLAMA3 = Splitter((_LLAMA3_WORDS,), whole_words=True, adds_bos=True)
_O200K_WORDS = _cased_words(f"{_CONTRACTION}?", _THREE_DIGITS)
# DeepSeek-V2's tokenizer lists its letters one by one: those with a case, but for these blocks.
_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
_DEEPSEEK2_WORDS = (
    r"[\r\n]",
    rf"\s?(?:(?![{_UNLISTED}])[\p{{Lu}}\p{{Ll}}\p{{Lt}}])+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}+",
)
_DEEPSEEK3_WORDS = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_QWEN2 = Splitter((_plain_words(r"\p{L}", _SYMBOL, DIGIT),))
_TEKKEN = Splitter((_cased_words("", DIGIT),), whole_words=True, adds_bos=True)

SPLITTERS = {
    **dict.fromkeys(("gpt-2", "roberta-bpe", "modern-bert"), Splitter((GPT2_WORDS,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitter((DIGIT, GPT2_WORDS))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": Splitter((_plain_words(r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]", DIGIT),)),
    **dict.fromkeys(("gpt-4o", "llama4"), Splitter((_O200K_WORDS,))),
    **dict.fromkeys(("granite-embed-multi-97m", "inkling2"), Splitter((_O200K_WORDS,), True)),
    **dict.fromkeys(("smaug-bpe", "dbrx", "glm4", "chatglm-bpe"), Splitter((_LLAMA3_WORDS,))),
    "deepseek-llm": Splitter(_DEEPSEEK2_WORDS),
    "deepseek-v3": Splitter(_DEEPSEEK3_WORDS),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "default": Splitter((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", r"[0-9]{3}")),
}

# A printable byte stands for itself in the vocabulary. The rest take U+0100 and up, in order.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_CHARACTERS = [chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in range(256)]
_BYTES = {character: bytes([byte]) for byte, character in enumerate(_CHARACTERS)}


class ByteLevel(Merging):
    """GGUF calls this `gpt2`. Words are spelled in bytes, and merge in the order of a list."""

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        import regex  # It is slow to import, and SentencePiece does without it.

        if not (name := keys.text("pre", "")):
            raise JModelsError(
                "the model file names no pre-tokenizer, and a wrong one gives wrong answers; use a "
                "newer file, or --override-key tokenizer.ggml.pre=NAME with one of "
                + ", ".join(sorted(SPLITTERS))
            )
        if name not in SPLITTERS:
            raise JModelsError(
                f"unknown pre-tokenizer {name!r}; jmodels has {', '.join(sorted(SPLITTERS))}"
            )
        splitter = SPLITTERS[name]
        self._vocabulary = vocabulary
        self._merges = _merge_ranks(keys)
        self.adds_bos = splitter.adds_bos
        self._whole_words = splitter.whole_words
        self._patterns = list(map(regex.compile, splitter.patterns))

    def decode(self, token: int) -> bytes:
        piece = self._vocabulary.pieces[token].decode(errors="replace")
        return b"".join(_BYTES.get(character) or character.encode() for character in piece)

    def _words(self, text: str) -> Iterable[str]:
        seen = with_stand_ins(text)
        words: Iterable[str] = [seen]
        for pattern in self._patterns:
            words = _cut(pattern, words)
        if seen == text:
            return words
        bounds = accumulate(map(len, words), initial=0)
        return (text[start:end] for start, end in pairwise(bounds))

    def _encode_word(self, word: str, most: float) -> list[int]:
        spelled = word.encode().decode("latin-1").translate(_CHARACTERS)
        if self._whole_words and (whole := self._vocabulary.ids.get(spelled.encode())) is not None:
            return [whole]
        return [self._vocabulary.fallback(piece, word) for piece in self._pieces(spelled, most)]

    def _rank(self, left: bytes, right: bytes) -> float | None:
        return self._merges.get(left + b" " + right)
