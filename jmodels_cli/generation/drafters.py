"""Drafters guess the next tokens, so that one pass can check several. None can change an answer."""

from collections import defaultdict
from typing import Protocol

KEY_TOKENS = 3
CANDIDATES = 8  # Only the latest places with that key are tried.
LONGEST_MATCH = 32
# A pass with a draft costs up to half a step for each token, so a short match is not worth one.
SHORTEST_MATCH = 5
MISS_PENALTY = 3


class Drafter(Protocol):
    """A drafter serves one generation, whose tokens only grow from call to call."""

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """Guesses up to `most` of the tokens that follow."""

    def record(self, drafted: int, accepted: int) -> None:
        """Hears how many of its last guesses were right."""


class PromptLookup:
    """Finds the last few tokens earlier in the context, and guesses what followed them there."""

    def __init__(self) -> None:
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = KEY_TOKENS
        self._wanted_match = SHORTEST_MATCH

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """The longer a match has held, the longer it is likely to go on."""
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - KEY_TOKENS : end])].append(end)
        self._indexed = max(self._indexed, len(tokens))
        ends = self._ends.get(tuple(tokens[-KEY_TOKENS:]), [])[-CANDIDATES:]
        match, end = max(((_match_length(tokens, end), end) for end in ends), default=(0, 0))
        if match < self._wanted_match:
            return []
        # With the token before it, a draft fills whole tiles: 4, 8, 16 or 32 rows.
        count = min(most, (1 << match.bit_length() - 1) - 1)
        # A match that overlaps the end is a text that repeats.
        return [tokens[end + index % (len(tokens) - end)] for index in range(count)]

    def record(self, drafted: int, accepted: int) -> None:
        """After a draft that did not pay, the next needs a longer match."""
        change = MISS_PENALTY if 2 * accepted < drafted else -1
        self._wanted_match = min(max(self._wanted_match + change, SHORTEST_MATCH), LONGEST_MATCH)


def _match_length(tokens: list[int], end: int) -> int:
    length = KEY_TOKENS
    while length < min(end, LONGEST_MATCH) and tokens[end - length - 1] == tokens[-length - 1]:
        length += 1
    return length
