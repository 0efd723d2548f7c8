"""Gemma 4's tokenizer: SentencePiece's pieces, merged by a list of ranks within each line."""

import re
from collections.abc import Iterable

from jmodels_cli.files.metadata import Metadata
from jmodels_cli.text.sentencepiece import SentencePiece
from jmodels_cli.text.vocabulary import Vocabulary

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
