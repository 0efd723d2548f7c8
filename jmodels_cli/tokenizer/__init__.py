"""Turns text into tokens and back, with the vocabulary in a GGUF file's metadata."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from itertools import islice
from numbers import Integral

from gguf import TokenType

from jmodels_cli.errors import JModelsError, check_text
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer.bpe import ByteLevel, RankedPieces, SentencePiece
from jmodels_cli.tokenizer.subwords import Unigram, WordPiece
from jmodels_cli.tokenizer.unicode import composed
from jmodels_cli.tokenizer.vocabulary import SpecialTokens, Vocabulary, unescape

SCHEMES: dict[str, type[SentencePiece | ByteLevel | WordPiece | Unigram]] = {
    "llama": SentencePiece,
    "gpt2": ByteLevel,
    "gemma4": RankedPieces,
    "bert": WordPiece,
    "t5": Unigram,
}

# GGUF has no key for tokens that take the spaces after them, so Phi-3 is known by its name.
PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
PHI3_KEEPS_SPACES = {"<unk>", "<s>", "<|endoftext|>"}

# A text of up to this many characters is counted in full, even if it is far too long.
ALWAYS_COUNTED = 1 << 17


class ContextError(JModelsError):
    """A prompt does not fit the context."""


def too_long(count: int | str, ctx_size: int, remark: str = "") -> ContextError:
    return ContextError(
        "the prompt is too long; "  # Agents know an overflow by these words, and then compact.
        f"the prompt has {count} tokens, which does not fit a context of {ctx_size}{remark}"
    )


def counting_limit(ctx_size: int) -> int:
    """Counting goes some way past the context, so that the error can say how much to cut."""
    return ctx_size + max(ctx_size // 4, 4096)


def most_counted(text: str, ctx_size: int) -> float:
    return counting_limit(ctx_size) if len(text) > ALWAYS_COUNTED else math.inf


class Tokenizer:
    """Methods that take a `ctx_size` raise ContextError as soon as a prompt is far too long for
    it. The caller, who knows what room it needs, checks the length of what they return."""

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
        self._added_space = " " if self.adds_space else ""
        self.is_lossy = self._scheme.frames  # An encoder's tokens keep no line breaks.
        # Some Gemma 4 files deny the BOS that the model needs.
        self._adds_bos = keys.flag("add_bos_token", self._scheme.adds_bos) or name == "gemma4"
        # These tokens open and close a text that is pooled, and part a query from its document.
        adds_eos = name == "bert" or keys.flag("add_eos_token", self._scheme.frames)
        self.opener = self._with_bos([])
        self.closer = [self.eos] if adds_eos and self.eos is not None else []
        is_roberta = name != "bert" and keys.text("pre", "") != "modern-bert"
        is_doubled = is_roberta and keys.flag("add_sep_token", True)
        self.separator = self.closer * 2 if is_doubled else self.closer
        self._composes = keys.flag("normalizer.nfc", False)
        self._is_phi3 = bool(PHI3_NAME.search(metadata.text("general.name", "")))
        self._user_defined = self._specials(self.vocabulary.user_defined)
        self.control = self._specials(self.vocabulary.control)

    def encode(
        self, text: str, special: bool = False, bos: bool = True, ctx_size: int | None = None
    ) -> list[int]:
        """Returns a text's tokens. With `special`, the spelling of a control token becomes that
        token, and otherwise it stays text."""
        tokens = self._encode(check_text("the text", text), special, ctx_size)
        if not bos:
            return tokens
        tokens = self._with_bos(tokens)
        return tokens + self.closer if self._scheme.frames else tokens

    def encode_start(self, text: str, most: float, special: bool = False) -> list[int]:
        """Returns a text's own tokens, but may stop as soon as it has more than `most`."""
        tokens: list[int] = []
        for part in self._parts(text, special):
            if isinstance(part, int):
                tokens.append(part)
            else:
                plain = composed(part) if self._composes else part
                tokens += self._scheme.encode(self._added_space + plain, most - len(tokens))
            if len(tokens) > most:
                break
        return tokens

    def encode_fragment(self, text: str) -> list[int]:
        """Encodes text that continues other text, with no BOS, added space or special tokens."""
        return self._scheme.encode(text)

    def protect(self, text: str) -> str:
        """Escapes a user's text, so that `encode_rendered` finds no control token in it."""
        return self.control.escape(text)

    def user_defined(self, is_wanted: Callable[[str], bool]) -> SpecialTokens:
        """Returns a finder for some of the user-defined tokens, which can escape them too."""
        tokens = self.vocabulary.user_defined
        spelling = self.vocabulary.spelling
        return self._specials({token for token in tokens if is_wanted(spelling(token))})

    def encode_rendered(
        self, prompt: str, ctx_size: int | None = None, bos: bool = True
    ) -> list[int]:
        """Encodes a chat template's output, in which only the template's control tokens count."""
        tokens = self._encode(prompt, True, ctx_size)
        return self._with_bos(tokens) if bos else tokens

    def encode_infill(self, prefix: str, suffix: str, ctx_size: int) -> list[int] | None:
        """Asks for the text between two others. It returns None if the model has no such tokens."""
        if not (marks := self.vocabulary.infill_marks()):
            return None
        before, after = (
            self._encode(check_text("the text", t), False, ctx_size) for t in (prefix, suffix)
        )
        if len(marks) == 2:  # Mistral's models take the suffix first.
            return self._with_bos([marks[1], *after, marks[0], *before])
        return self._with_bos([marks[0], *before, marks[1], *after, marks[2]])

    def piece(self, token: int) -> bytes:
        """Returns what a token prints, which may be part of a character. Control tokens print
        nothing."""
        if token in self.vocabulary.user_defined:
            return self.vocabulary.pieces[token]
        if token in self.vocabulary.control or self.vocabulary.has_type(token, TokenType.UNUSED):
            return b""
        return self._scheme.decode(token)

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.piece, self.checked(tokens))).decode(errors="replace")
        return text.removeprefix(self._added_space)

    def checked(self, tokens: object, ctx_size: int | None = None) -> list[int]:
        """Returns a user's token ids as a list. Their number is checked before their values."""
        if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
            raise JModelsError(f"token ids must be a list of integers, not {type(tokens).__name__}")
        if ctx_size is not None:
            if not isinstance(tokens, Sized):
                most = counting_limit(ctx_size)
                if len(tokens := list(islice(tokens, most + 1))) > most:
                    raise too_long(f"more than {most}", ctx_size)
            if len(tokens) > ctx_size:
                raise too_long(len(tokens), ctx_size)
        ids = list(tokens)
        size = len(self.vocabulary)
        for token in ids:
            if not isinstance(token, Integral) or not 0 <= int(token) < size:
                raise JModelsError(
                    f"token ids run from 0 to {size - 1}: {token!r} is not a token id"
                )
        return list(map(int, ids))

    def _encode(self, text: str, special: bool, ctx_size: int | None) -> list[int]:
        most = most_counted(text, ctx_size) if ctx_size else math.inf
        tokens = self.encode_start(text, most, special)
        if ctx_size and len(tokens) > most:
            raise too_long(f"more than {most}", ctx_size)
        return tokens

    def _parts(self, text: str, special: bool) -> Iterator[str | int]:
        """Yields the special tokens in a text, and the plain text between them."""
        for part in self.control.split(text) if special else [text]:
            if isinstance(part, int):
                yield part
            else:
                yield from self._user_defined.split(*unescape(part))

    def _with_bos(self, tokens: list[int]) -> list[int]:
        """Adds a BOS if the model wants one, unless a template or a raw prompt already has it."""
        if not self._adds_bos or self.bos is None or tokens[:1] == [self.bos]:
            return tokens
        return [self.bos, *tokens]

    def _specials(self, tokens: set[int]) -> SpecialTokens:
        ids = {self.vocabulary.spelling(token): token for token in sorted(tokens)}
        edges = self.vocabulary.edges
        if self._is_phi3 and not edges.rstrip:
            edges = replace(edges, rstrip={ids[s] for s in ids.keys() - PHI3_KEEPS_SPACES})
        return SpecialTokens(ids, edges)
