"""Byte-level BPE, which GGUF calls `gpt2`: words are spelled in bytes, and pairs merge by rank."""

from dataclasses import dataclass

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.reporting import log
from jmodels_cli.tokenizer.merging import merge
from jmodels_cli.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is a token, whatever the merges
    adds_bos: bool = False


# Patterns are spelled as in each family's tokenizer.json, by which `convert` recognizes them.
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOL, _THREE_DIGITS = r"[^\s\p{L}\p{N}]", r"\p{N}{1,3}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def _words(letter: str, symbol: str, number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{number}| ?{symbol}+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, number: str) -> str:
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{number}"
        rf"| ?{_SYMBOL}+[\r\n/]*|{_SPACES}"
    )


_LLAMA3_WORDS = _words(r"\p{L}", _SYMBOL, _THREE_DIGITS)
_LLAMA3 = Splitter((_LLAMA3_WORDS,), whole_words=True, adds_bos=True)
_QWEN2 = Splitter((_words(r"\p{L}", _SYMBOL, DIGIT),))
_TEKKEN = Splitter((_cased_words("", DIGIT),), whole_words=True, adds_bos=True)

SPLITTERS = {
    "gpt-2": Splitter((GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitter((DIGIT, GPT2_WORDS))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": Splitter((_words(r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]", DIGIT),)),
    "gpt-4o": Splitter((_cased_words(f"{_CONTRACTION}?", _THREE_DIGITS),)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitter((_LLAMA3_WORDS,))),
    **dict.fromkeys(("tekken", "pixtral"), _TEKKEN),
    "default": Splitter((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", r"[0-9]{3}")),
}


# A printable byte stands for itself in the vocabulary. The rest take U+0100 and up, in order.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_CHARACTERS = [chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in range(256)]
_SYMBOLS = [character.encode() for character in _CHARACTERS]
_BYTES = {character: bytes([byte]) for byte, character in enumerate(_CHARACTERS)}


class ByteLevel:
    adds_space = False
    default_bos = default_eos = None

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        import regex  # slow to import, and SentencePiece does without it

        if "pre" not in keys:
            log.warning("the model file names no pre-tokenizer, which may make answers worse")
        name = keys.text("pre", "default")
        if name not in SPLITTERS:
            raise JModelsError(
                f"unknown pre-tokenizer {name!r}; jmodels has {', '.join(sorted(SPLITTERS))}"
            )
        splitter = SPLITTERS[name]
        merges = keys.strings("merges")
        self.adds_bos = splitter.adds_bos
        self._vocabulary = vocabulary
        self._whole_words = splitter.whole_words
        self._patterns = [regex.compile(f"({pattern})") for pattern in splitter.patterns]
        self._ranks = dict(zip(merges, range(len(merges)), strict=True))

    def encode(self, text: str) -> list[int]:
        words = [text]
        for pattern in self._patterns:
            # Both the matches and what lies between them.
            words = [part for word in words for part in pattern.split(word) if part]
        known = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in known[word]]

    def decode(self, token: int) -> bytes:
        piece = self._vocabulary.pieces[token].decode(errors="replace")
        return b"".join(_BYTES.get(character) or character.encode() for character in piece)

    def _encode_word(self, word: str) -> list[int]:
        ids = self._vocabulary.ids
        symbols = [_SYMBOLS[byte] for byte in word.encode()]
        if self._whole_words and (whole := b"".join(symbols)) in ids:
            return [ids[whole]]
        pieces = merge(symbols, lambda left, right: self._ranks.get(left + b" " + right))
        return [self._vocabulary.fallback(piece, word) for piece in pieces]
