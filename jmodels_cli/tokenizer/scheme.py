"""What every way of tokenizing shares: a text is cut into words, and each is encoded once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # It starts the pieces that start a word.
# So many words of up to this length are remembered from one text to the next.
MOST_REMEMBERED = 1 << 15
LONGEST_REMEMBERED = 32


class Scheme(ABC):
    adds_bos = adds_space = False
    frames = False  # It is an encoder's, whose texts all end in a token too.
    default_bos: int | None = None
    default_eos: int | None = None

    @abstractmethod
    def decode(self, token: int) -> bytes:
        """Returns the bytes of the text that a token stands for."""

    @abstractmethod
    def _words(self, text: str) -> Iterable[str]:
        """Cuts a text into words, as they are asked for. No token spans two of them."""

    @abstractmethod
    def _encode_word(self, word: str, most: float) -> list[int]:
        """Returns the tokens of one word, and may stop as `encode` does."""

    def encode(self, text: str, most: float = math.inf) -> list[int]:
        """Returns the text's tokens, but may stop as soon as it has more than `most`."""
        tokens: list[int] = []
        remembered = self._remembered
        for word in self._words(text):
            if (known := remembered.get(word)) is not None:
                tokens += known
            elif len(word) > LONGEST_REMEMBERED:
                tokens += self._encode_word(word, most - len(tokens))
            else:
                if len(remembered) >= MOST_REMEMBERED:
                    remembered.clear()
                tokens += remembered.setdefault(word, self._encode_word(word, math.inf))
            if len(tokens) > most:
                break
        return tokens

    @cached_property
    def _remembered(self) -> dict[str, list[int]]:
        return {}
