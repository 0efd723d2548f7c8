"""Byte-level BPE, which GGUF calls `gpt2`: words are spelled in bytes, and pairs merge by rank."""

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.reporting import log
from jmodels_cli.text.merging import merge
from jmodels_cli.text.splitters import SPLITTERS
from jmodels_cli.text.vocabulary import Vocabulary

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
