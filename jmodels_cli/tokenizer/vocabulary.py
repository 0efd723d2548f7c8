"""A model's pieces, and which of them are special."""

import re
import sys
from collections.abc import Iterator

import numpy as np
from gguf import TokenType

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata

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


MAX_TOKEN_BYTES = 4096

# Files often declare only one of the tokens that end a turn, so these count by their spelling.
END_SPELLINGS = (
    b"</s>",
    b"<EOT>",
    b"<end_of_turn>",
    b"<end_of_utterance>",
    b"<eos>",
    b"<turn|>",
    b"<|end_of_text|>",
    b"<|endoftext|>",
    b"<|end|>",
    b"<|eom_id|>",
    b"<|eot_id|>",
    b"<|im_end|>",
    b"<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>".encode(),
)
FILL_IN_SPELLINGS = (
    b"<file_sep>",
    b"<fim_pad>",
    b"<reponame>",
    b"<|file_sep|>",
    b"<|fim_pad|>",
    b"<|repo_name|>",
)


class Vocabulary:
    def __init__(self, keys: Metadata) -> None:
        self._keys = keys
        self.pieces = keys.strings("tokens")
        if not self.pieces:
            raise JModelsError("the model file has no tokens")
        if max(map(len, self.pieces)) > MAX_TOKEN_BYTES:
            raise JModelsError(f"the model file has a token of over {MAX_TOKEN_BYTES} bytes")
        self.ids = dict(zip(self.pieces, range(len(self.pieces)), strict=True))
        self._types = keys.integers("token_type", len(self), TokenType.NORMAL)

        spelled = {self.ids[p] for p in END_SPELLINGS + FILL_IN_SPELLINGS if p in self.ids}
        if b"<|tool_response>" in self.ids:  # to Gemma 4, </s> is only a piece of HTML
            spelled.discard(self.ids.get(b"</s>", -1))
        declared = {
            self.declared(role) for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
        }
        self.ends = spelled | {token for token in declared if token is not None}
        self.ends.update(self._listed("eos_token_ids"))
        self.suppressed = self._listed("suppress_tokens")  # never generated
        self.control = spelled | self._of_type(TokenType.CONTROL) | self._of_type(TokenType.UNKNOWN)
        self.user_defined = self._of_type(TokenType.USER_DEFINED) - self.control
        self._unknown = self.declared("unknown")

    def __len__(self) -> int:
        return len(self.pieces)

    def declared(self, role: str, default: int | None = None) -> int | None:
        """The token that the file gives a role such as `bos`. Some write -1 for none."""
        key = f"{role}_token_id"
        token = self._keys.integer(key, least=-1, most=1 << 32) if key in self._keys else default
        return token if token is not None and 0 <= token < len(self) else None

    def has_type(self, token: int, kind: TokenType) -> bool:
        # Not as a NumPy scalar: comparing one with an enum can swallow a Ctrl-C.
        return bool(self._types.item(token) == kind)

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.pieces[token].decode(errors="replace")

    def fallback(self, piece: bytes, text: str) -> int:
        """The token for a piece of `text` that cannot be cut any smaller."""
        token = self.ids.get(piece, self._unknown)
        if token is None:
            raise JModelsError(f"the model's vocabulary has no token for part of {text[:40]!r}")
        return token

    def _listed(self, key: str) -> list[int]:
        tokens = self._keys.integers(key, None, default=0).tolist()
        return [token for token in tokens if 0 <= token < len(self)]

    def _of_type(self, kind: TokenType) -> set[int]:
        return set(np.flatnonzero(self._types == kind).tolist())
