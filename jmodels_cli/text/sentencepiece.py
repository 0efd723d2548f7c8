"""SentencePiece BPE, which GGUF calls `llama`: pieces merge by score, and fall back to bytes."""

import re

from gguf import TokenType

from jmodels_cli.files.metadata import Metadata
from jmodels_cli.text.merging import merge
from jmodels_cli.text.vocabulary import Vocabulary

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
BYTE_PIECE = re.compile(rb"<0x([0-9A-F]{2})>")


class SentencePiece:
    adds_bos = True
    default_bos: int | None = 1
    default_eos: int | None = 2

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ranks = (-keys.numbers("scores", len(vocabulary), 0).astype("f")).data
        self.adds_space = keys.flag("add_space_prefix", True)

    def encode(self, text: str) -> list[int]:
        ids = self._vocabulary.ids
        spaced = text.replace(" ", SPACE)
        tokens = []
        for piece in merge([character.encode() for character in spaced], self._rank):
            if piece in ids:
                tokens.append(ids[piece])
            else:
                tokens += [self._vocabulary.fallback(b"<0x%02X>" % byte, text) for byte in piece]
        return tokens

    def decode(self, token: int) -> bytes:
        piece = self._vocabulary.pieces[token]
        if self._vocabulary.has_type(token, TokenType.BYTE) and (
            byte := BYTE_PIECE.fullmatch(piece)
        ):
            return bytes([int(byte[1], 16)])
        return piece.replace(SPACE.encode(), b" ")

    def _rank(self, left: bytes, right: bytes) -> float | None:
        token = self._vocabulary.ids.get(left + right)
        return None if token is None or token in self._vocabulary.control else self._ranks[token]
