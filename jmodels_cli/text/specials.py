"""Finds the spellings of special tokens in text."""

import re
import sys
from collections.abc import Iterator

from jmodels_cli.errors import JModelsError

# Each length costs a look-up at each place where a spelling may start.
MAX_CHARACTERS = 256

# Text is checked to be valid Unicode, so a lone surrogate in it can only be ours.
_ESCAPE = "\ud800"
_ESCAPED = re.compile(_ESCAPE + "([0-9]{7})")
_SPACES = re.compile(r"\s+", re.ASCII)


class SpecialTokens:
    """Looks spellings up by length. Gemma has thousands, which take too long as one pattern."""

    def __init__(self, ids: dict[str, int], take_spaces: set[str]) -> None:
        self._take_spaces = take_spaces  # spellings that take the white space after them along
        self._ids = {spelling: token for spelling, token in ids.items() if spelling}
        lengths: dict[str, set[int]] = {}
        for spelling in self._ids:
            if len(spelling) > MAX_CHARACTERS:
                raise JModelsError(
                    f"the model file has a special token of over {MAX_CHARACTERS} characters"
                )
            lengths.setdefault(spelling[:2], set()).add(len(spelling))
        self._lengths = {start: sorted(sizes, reverse=True) for start, sizes in lengths.items()}
        initials = "".join({start[0] for start in lengths})
        self._initial = re.compile(f"[{re.escape(initials)}]" if initials else "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens that are spelled out, and the text between them. The longest one wins."""
        done = 0
        for start, spelling in self._matches(text):
            if start < done:
                continue
            if start > done:
                yield text[done:start]
            yield self._ids[spelling]
            done = start + len(spelling)
            if spelling in self._take_spaces and (spaces := _SPACES.match(text, done)):
                done = spaces.end()
        if done < len(text):
            yield text[done:]

    def escape(self, text: str) -> str:
        """Hides every spelling from `split` by its first character, until `unescape`."""
        parts, done = [], 0
        for start, spelling in self._matches(text):
            parts += [text[done:start], f"{_ESCAPE}{ord(spelling[0]):07}"]
            done = start + 1
        return "".join(parts) + text[done:]

    def _matches(self, text: str) -> Iterator[tuple[int, str]]:
        for match in self._initial.finditer(text):
            start = match.start()
            for size in (*self._lengths.get(text[start : start + 2], ()), 1):
                if (spelling := text[start : start + size]) in self._ids:
                    yield start, spelling
                    break


def unescape(text: str) -> str:
    """A template may have cut an escape short, or made up a code that is no character."""
    text = _ESCAPED.sub(lambda match: chr(min(int(match[1]), sys.maxunicode)), text)
    return text.encode(errors="ignore").decode()
