"""Finds marks, such as stop strings, in text that comes a piece at a time."""

from collections.abc import Sequence


class Cutter:
    """Lets text through up to the first mark."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks = marks
        self._longest = max(map(len, marks), default=0)
        self._held = ""
        self.rest: str | None = None  # once a mark has come: that mark, and what came with it

    def push(self, text: str, last: bool = False) -> str:
        """The text that is now certain. What may yet become a mark is held back."""
        if self.rest is not None:
            return ""
        text = self._held + text
        # The mark that is complete first wins, so the result does not depend on the token split.
        found = [(at + len(mark), at) for mark in self._marks if (at := text.find(mark)) >= 0]
        if found:
            self.rest = text[min(found)[1] :]
            return text[: min(found)[1]]
        certain = len(text) if last else self._start_of_partial_mark(text)
        self._held = text[certain:]
        return text[:certain]

    def _start_of_partial_mark(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest), len(text)):
            if any(mark.startswith(text[start:]) for mark in self._marks):
                return start
        return len(text)
