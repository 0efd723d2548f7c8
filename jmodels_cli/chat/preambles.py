"""Finds where a conversation's system message and tools end, among the tokens of its prompt.

Templates put them in any order, or within the first turn. So the preamble is taken to be the text
that stays the same when the user says something else. It never holds a word of the user's.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from jmodels_cli.tokenizer import Tokenizer

# A shorter system message and tools are computed in less time than it takes to find their end.
LEAST_CHARACTERS = 256

# It takes a user's message, and a part of the preamble to change: "system", "tools" or none.
Render = Callable[[str, str], str]


@dataclass(frozen=True)
class Preamble:
    tokens: list[int]
    ends: tuple[int, ...]  # The system message or the tools end at each. The last is the whole.

    @staticmethod
    def of(render: Render, tokenizer: Tokenizer) -> "Preamble":
        usual = render("A", "")
        others = render("B", ""), render("A", "system"), render("A", "tools")
        whole, *parts = (os.path.commonprefix([usual, other]) for other in others)  # noqa: RUF071
        tokens = tokenizer.encode_rendered(whole)
        inner = (tokenizer.encode_rendered(part) for part in parts if len(part) < len(whole))
        ends = {len(tokens), *(_shared(tokens, part) for part in inner)}
        return Preamble(tokens, tuple(sorted(ends)))

    def ends_within(self, prompt: list[int]) -> tuple[int, ...]:
        """The last token may merge with the start of another user's text, so it is left out."""
        shared = min(_shared(self.tokens, prompt), len(self.tokens) - 1, len(prompt) - 1)
        return tuple(sorted({min(end, shared) for end in self.ends} - {0, -1}))


def _shared(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
