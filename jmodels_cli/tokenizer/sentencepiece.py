"""SentencePiece BPE, which GGUF calls `llama`: pieces merge by score, and fall back to bytes."""

import re
from collections.abc import Iterable
from functools import cached_property

from gguf import TokenType

from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer.merging import merge
from jmodels_cli.tokenizer.vocabulary import Vocabulary

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
BYTE_PIECE = re.compile(rb"<0x([0-9A-F]{2})>")
# From here on, finding where words start pays for its look at the whole vocabulary.
LONG_TEXT = 16384


class SentencePiece:
    adds_bos = True
    default_bos: int | None = 1
    default_eos: int | None = 2

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ranks = (-keys.numbers("scores", len(vocabulary), 0).astype("f")).data
        self.adds_space = keys.flag("add_space_prefix", True)

    def encode(self, text: str) -> list[int]:
        spaced = text.replace(" ", SPACE)
        words = self._word_starts.split(spaced) if len(text) > LONG_TEXT else [spaced]
        known = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in known[word]]

    def decode(self, token: int) -> bytes:
        piece = self._vocabulary.pieces[token]
        if self._vocabulary.has_type(token, TokenType.BYTE) and (
            byte := BYTE_PIECE.fullmatch(piece)
        ):
            return bytes([int(byte[1], 16)])
        return piece.replace(SPACE.encode(), b" ")

    @cached_property
    def _word_starts(self) -> re.Pattern[str]:
        """Spaces that no merge can join to the character before them. Cutting there changes no
        token, and a long text then repeats its words."""
        joined = b"\n".join(self._merged_pieces()).decode(errors="replace")
        joinable = "".join(set(re.findall(f"(?=(.){SPACE})", joined, re.DOTALL)))
        return re.compile(f"(?<![{re.escape(joinable)}{SPACE}])(?={SPACE})")

    def _merged_pieces(self) -> Iterable[bytes]:
        return self._vocabulary.pieces

    def _encode_word(self, word: str) -> list[int]:
        ids, tokens = self._vocabulary.ids, []
        for piece in merge([character.encode() for character in word], self._rank):
            if piece in ids:
                tokens.append(ids[piece])
            else:
                tokens += [self._vocabulary.fallback(b"<0x%02X>" % byte, word) for byte in piece]
        return tokens

    def _rank(self, left: bytes, right: bytes) -> float | None:
        token = self._vocabulary.ids.get(left + right)
        return None if token is None or token in self._vocabulary.control else self._ranks[token]


_LINES_AND_BREAKS = re.compile(r"[^\n]+|\n+")


class RankedPieces(SentencePiece):
    default_bos = default_eos = None

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        merges = keys.strings("merges")
        self._vocabulary = vocabulary
        self._merges = dict(zip(merges, range(len(merges)), strict=True))
        self.adds_space = False

    def encode(self, text: str) -> list[int]:
        ids, tokens = self._vocabulary.ids, []
        for part in _LINES_AND_BREAKS.findall(text):
            whole = ids.get(part.encode()) if part[0] == "\n" else None
            tokens += super().encode(part) if whole is None else [whole]
        return tokens

    def _merged_pieces(self) -> Iterable[bytes]:
        return (merge.replace(b" ", b"") for merge in self._merges)

    def _rank(self, left: bytes, right: bytes) -> float | None:
        return self._merges.get(left + b" " + right)
