"""Text to tokens and back, from a GGUF file's metadata."""

import re
from collections.abc import Iterable, Sized
from itertools import islice
from numbers import Integral

from gguf import TokenType

from jmodels_cli.errors import JModelsError, check_text
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer.byte_level import ByteLevel
from jmodels_cli.tokenizer.sentencepiece import RankedPieces, SentencePiece
from jmodels_cli.tokenizer.vocabulary import SpecialTokens, Vocabulary, unescape

SCHEMES: dict[str, type[SentencePiece | ByteLevel]] = {
    "llama": SentencePiece,
    "gpt2": ByteLevel,
    "gemma4": RankedPieces,
}

# GGUF has no key for tokens that take the spaces after them, so Phi-3 is known by its name.
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
PHI3_KEEPS_SPACES = {"<unk>", "<s>", "<|endoftext|>"}


# A prompt that is too long is counted this far past the context, so that the error can say by how
# much. Counting further would only cost time and memory.
COUNTED_EXCESS = 1 << 15


class ContextError(JModelsError):
    """A prompt does not fit the context."""


def too_long(count: int | str, ctx_size: int, remark: str = "") -> ContextError:
    return ContextError(
        f"the prompt has {count} tokens, which does not fit a context of {ctx_size}{remark}"
    )


class Tokenizer:
    def __init__(self, metadata: Metadata) -> None:
        keys = metadata.section("tokenizer.ggml")
        name = keys.text("model")
        if name not in SCHEMES:
            raise JModelsError(f"unknown tokenizer {name!r}; jmodels has {', '.join(SCHEMES)}")
        self.vocabulary = Vocabulary(keys)
        self._scheme = SCHEMES[name](keys, self.vocabulary)
        self.bos = self.vocabulary.declared("bos", self._scheme.default_bos)
        self.eos = self.vocabulary.declared("eos", self._scheme.default_eos)
        self.adds_space = self._scheme.adds_space
        # Some Gemma 4 files deny the BOS that the model needs.
        self._adds_bos = keys.flag("add_bos_token", self._scheme.adds_bos) or name == "gemma4"
        self._is_phi3 = bool(PHI3_NAME.search(metadata.text("general.name", "")))
        self._user_defined = self._specials(self.vocabulary.user_defined)
        self._control = self._specials(self.vocabulary.control)

    def encode(
        self, text: str, special: bool = False, bos: bool = True, ctx_size: int | None = None
    ) -> list[int]:
        """With `special`, control tokens that are spelled out in the text become themselves. With
        `ctx_size`, a text that is far too long for it raises ContextError early."""
        check_text("the text", text)
        tokens = _take(self._encode_marked(text) if special else self._encode_plain(text), ctx_size)
        return self._with_bos(tokens) if bos else tokens

    def encode_fragment(self, text: str) -> list[int]:
        """Text that goes on from other text: no BOS, no added space, and no special tokens."""
        return self._scheme.encode(text)

    def protect(self, text: str) -> str:
        """Marks a user's text so that it stays text in `encode_rendered`."""
        return self._control.escape(text)

    def encode_rendered(self, prompt: str, ctx_size: int | None = None) -> list[int]:
        """A chat template's output, in which only the template's own control tokens count."""
        return self._with_bos(_take(self._encode_marked(prompt), ctx_size))

    def piece(self, token: int) -> bytes:
        """What a token prints, which may be part of a character. Control tokens print nothing."""
        if token in self.vocabulary.user_defined:
            return self.vocabulary.pieces[token]
        if token in self.vocabulary.control or self.vocabulary.has_type(token, TokenType.UNUSED):
            return b""
        return self._scheme.decode(token)

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.piece, self.checked(tokens))).decode(errors="replace")
        return text.removeprefix(" " * self.adds_space)

    def checked(self, tokens: object, ctx_size: int | None = None) -> list[int]:
        """Returns a user's token ids as a list. Their number is checked before their values."""
        if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
            raise JModelsError(f"token ids must be a list of integers, not {type(tokens).__name__}")
        if ctx_size is not None and isinstance(tokens, Sized) and len(tokens) > ctx_size:
            raise too_long(len(tokens), ctx_size)
        ids, size = _take(tokens, ctx_size), len(self.vocabulary)
        for token in ids:
            if not isinstance(token, Integral) or not 0 <= int(token) < size:
                raise JModelsError(f"{token!r} is not a token id; they run from 0 to {size - 1}")
        return list(map(int, ids))

    def _encode_marked(self, text: str) -> list[int]:
        tokens = []
        for part in self._control.split(text):
            tokens += [part] if isinstance(part, int) else self._encode_plain(unescape(part))
        return tokens

    def _encode_plain(self, text: str) -> list[int]:
        tokens = []
        for part in self._user_defined.split(text):
            tokens += (
                [part]
                if isinstance(part, int)
                else self._scheme.encode(" " * self.adds_space + part)
            )
        return tokens

    def _with_bos(self, tokens: list[int]) -> list[int]:
        """Templates and raw prompts often bring their own."""
        if not self._adds_bos or self.bos is None or tokens[:1] == [self.bos]:
            return tokens
        return [self.bos, *tokens]

    def _specials(self, tokens: set[int]) -> SpecialTokens:
        ids = {self.vocabulary.spelling(token): token for token in sorted(tokens)}
        return SpecialTokens(ids, ids.keys() - PHI3_KEEPS_SPACES if self._is_phi3 else set())


def _take(tokens: Iterable[int], ctx_size: int | None) -> list[int]:
    """Lists the tokens, but gives up once they are far too many for the context."""
    if ctx_size is None:
        return list(tokens)
    most = ctx_size + COUNTED_EXCESS
    taken = list(islice(tokens, most + 1))
    if len(taken) > most:
        raise too_long(f"more than {most}", ctx_size)
    return taken
