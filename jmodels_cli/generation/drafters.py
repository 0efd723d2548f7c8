"""Guesses the next tokens by finding the last few earlier in the context."""

from collections import defaultdict

KEY_TOKENS = 3
CANDIDATES = 8  # of the latest places with that key
LONGEST_MATCH = 32
# A pass with a draft costs up to half a step for each token, so a short match is not worth one.
SHORTEST_MATCH = 5
MISS_PENALTY = 3


class Drafter:
    def __init__(self, history: list[int]) -> None:
        """`history` is the caller's, and only grows."""
        self._history = history
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = KEY_TOKENS
        self._wanted_match = SHORTEST_MATCH
        self.drafted = self.accepted = 0

    def propose(self, most: int) -> list[int]:
        """The longer a match has held, the longer it is likely to go on."""
        history = self._history
        for end in range(self._indexed, len(history)):
            self._ends[tuple(history[end - KEY_TOKENS : end])].append(end)
        self._indexed = max(self._indexed, len(history))
        ends = self._ends.get(tuple(history[-KEY_TOKENS:]), [])[-CANDIDATES:]
        match, end = max(((self._match_length(end), end) for end in ends), default=(0, 0))
        if match < self._wanted_match:
            return []
        # With the token before it, a draft fills whole tiles: 4, 8, 16 or 32 rows.
        count = min(most, (1 << match.bit_length() - 1) - 1)
        # A match that overlaps the end is a text that repeats.
        return [history[end + index % (len(history) - end)] for index in range(count)]

    def record(self, drafted: int, accepted: int) -> None:
        """After a draft that did not pay, the next needs a longer match."""
        self.drafted += drafted
        self.accepted += accepted
        change = MISS_PENALTY if 2 * accepted < drafted else -1
        self._wanted_match = min(max(self._wanted_match + change, SHORTEST_MATCH), LONGEST_MATCH)

    def _match_length(self, end: int) -> int:
        history, length = self._history, KEY_TOKENS
        while (
            length < min(end, LONGEST_MATCH) and history[end - length - 1] == history[-length - 1]
        ):
            length += 1
        return length
