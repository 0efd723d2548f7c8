"""Turns the bytes of tokens into text as they come: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str], strip_space: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = stops
        self._strip_space = strip_space
        self._held = ""
        self.stopped = False

    def push(self, piece: bytes, last: bool = False) -> str:
        """The text that is now certain. What may yet become a stop string is held back."""
        if self.stopped:
            return ""
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece, last)
        # The stop that is complete first wins, so the result does not depend on the token split.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if last else self._start_of_partial_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _start_of_partial_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
