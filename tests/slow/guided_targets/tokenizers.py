"""Tokenizers: any vocabulary with some text, and sound vocabularies with any text."""

import math
from contextlib import contextmanager

import numpy as np
from gguf import TokenType

from guided_targets import JsonTarget, Target
from guided_targets.model_files import stored_keys
from jmodels_cli import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer import Tokenizer, bpe, subwords, vocabulary

SPACE = "\u2581"
CONTROL = ["<unk>", "<s>", "</s>", "<|end|>"]
USER_DEFINED = ["<think>", "<|u|>"]
MERGES = ["t h", "th e", "a a", "aa aa", "_ t", "_t h", "_ _", "a _", "1 2", "12 3", "\n \n"]
TEXT = "the\n\n aaa 123's <s>É<think>\u4e00"


def charsmap():
    """Returns SentencePiece's rules for normalizing, with one rule: `b` becomes `th`."""
    units = np.zeros(0x64, "<u4")
    units[ord("b")] = 1 << 10 | 0x100 | ord("b")
    units[ord("b") ^ 1] = 1 << 31
    return [*units.nbytes.to_bytes(4, "little"), *units.tobytes(), *b"th\0"]


def vocabulary_keys(model, has_every_byte):
    """Returns the keys under `tokenizer.ggml` for a tiny vocabulary."""
    space, line = ("\u0120", "\u010a") if model == "gpt2" else (SPACE, "\n")
    merges = [merge.replace("_", space).replace("\n", line) for merge in MERGES]
    merges = merges if has_every_byte else merges[:5]
    normal = [*"thea123", space, line, *(merge.replace(" ", "") for merge in merges)]
    as_bytes = [f"<0x{byte:02X}>" for byte in (range(256) if has_every_byte else b"s")]
    if model == "gpt2":
        codes = *range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)
        normal += [chr(code) for code in codes if has_every_byte and chr(code) not in normal]
        as_bytes = []
    groups = {TokenType.CONTROL: CONTROL, TokenType.USER_DEFINED: USER_DEFINED}
    groups |= {TokenType.NORMAL: normal, TokenType.BYTE: as_bytes}
    tokens = [token for group in groups.values() for token in group]
    keys = {"model": model, "tokens": tokens, "unknown_token_id": 0}
    keys["token_type"] = [int(kind) for kind, group in groups.items() for _ in group]
    if model in ("gpt2", "gemma4"):
        return keys | {"merges": merges, "pre": "gpt-2", "bos_token_id": 1}
    return keys | {"scores": [-float(token % 5) for token in range(len(tokens))]}


def tokenizer_of(keys):
    values = {}
    for key, value in stored_keys(keys).items():
        if isinstance(value, list):
            value = [text.encode(errors="surrogatepass") for text in value]
        elif isinstance(value, np.generic):
            value = value.item()
        values[key if key == "general.name" else f"tokenizer.ggml.{key}"] = value
    return Tokenizer(Metadata(values))


@contextmanager
def as_if_long():
    """Sends a text of a few characters down the paths that are for thousands."""
    limits = [(bpe, "CHUNK"), *((module, "LONG_TEXT") for module in (bpe, subwords, vocabulary))]
    usual = [getattr(*limit) for limit in limits]
    for limit in limits:
        setattr(*limit, 3)
    try:
        yield
    finally:
        for limit, value in zip(limits, usual, strict=True):
            setattr(*limit, value)


class Vocabularies(JsonTarget):
    """The keys of a vocabulary, and a text. Whatever it encodes to can be decoded."""

    most_bytes = 2500

    def examples(self):
        for model in "llama", "gpt2", "gemma4", "bert", "t5":
            yield {"keys": vocabulary_keys(model, False), "texts": ["the s<s> a", "\n"]}
        keys = vocabulary_keys("t5", False) | {"precompiled_charsmap": charsmap()}
        yield {"keys": keys, "texts": ["be"]}
        keys = vocabulary_keys("llama", False) | {"general.name": "phi3", "eos_token_ids": [3]}
        keys |= {f"fim_{role}_token_id": 3 for role in ("pre", "suf", "mid")}
        yield {"keys": keys, "texts": ["<|end|> a", "a"]}

    def check(self, keys, texts):
        tokenizer = tokenizer_of(keys)
        size = len(tokenizer.vocabulary)
        before, after = [*texts, "", ""][:2]
        if self.one_in(4):
            with as_if_long():
                tokens = tokenizer.encode(before, special=True, ctx_size=2)
        else:
            tokens = tokenizer.encode(before, special=True)
        if self.one_in(3):
            tokens += tokenizer.encode_infill(before, after, 9) or []
            tokens += [*tokenizer.vocabulary.ends, *tokenizer.vocabulary.suppressed]
        assert all(type(token) is int and 0 <= token < size for token in tokens)
        tokenizer.decode([*tokens, self.checksum % size]).encode()


class Texts(Target):
    """A byte that picks a tokenizer, one that picks a property, and then the text."""

    most_bytes = 48
    traces_comparisons = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        splitters = {splitter: name for name, splitter in bpe.SPLITTERS.items()}.values()
        kinds = [("gpt2", {"pre": name}) for name in splitters]
        kinds += [("llama", {}), ("llama", {"add_space_prefix": False}), ("gemma4", {})]
        kinds += [("bert", {}), ("t5", {"precompiled_charsmap": charsmap()})]
        # A tokenizer remembers words, so the paths for long texts need a twin.
        self._twins = [
            [tokenizer_of(vocabulary_keys(model, True) | keys) for _ in range(2)]
            for model, keys in kinds
        ]
        self._properties = self._round_trip, self._stays_text, self._long_paths, self._starts

    def seeds(self):
        picks = [(a, b) for a in range(len(self._twins)) for b in range(len(self._properties))]
        return [bytes(pick) + TEXT.encode() for pick in picks]

    def dictionary(self):
        words = [*CONTROL, *USER_DEFINED, SPACE, "the", "aaaa", "\r\n", "'LL", "e\u0301", "\u00a0"]
        words += ["\u200d", "\ufeff", "\ufffd", "\U0001f600", "\u03a3", "\u0130", "\u2028", "\x1c"]
        return [word.encode() for word in words]

    def run(self, data):
        if len(data) >= 2:
            check = self._properties[data[1] % len(self._properties)]
            try:
                check(data[2:].decode(errors="ignore"), *self._twins[data[0] % len(self._twins)])
            except JModelsError as error:
                raise AssertionError("a sound vocabulary takes any text") from error

    def _round_trip(self, text, tokenizer, _):
        decoded = tokenizer.decode(tokenizer.encode(text))
        # SentencePiece has its own character for a space, and adds one after each special token.
        has_marks = tokenizer.adds_space and any(mark in text for mark in USER_DEFINED)
        if not (tokenizer.is_lossy or has_marks):
            assert decoded in (text, text.replace(SPACE, " "))

    def _stays_text(self, text, tokenizer, _):
        tokens = tokenizer.encode(text, bos=False)
        assert set(tokens) & tokenizer.vocabulary.control <= ({0} if tokenizer.is_lossy else set())
        rendered = tokenizer.encode_rendered(f"<s>{tokenizer.protect(text)}</s>")
        assert rendered[rendered.index(1) :] == [1, *tokens, 2]

    def _long_paths(self, text, tokenizer, twin):
        with as_if_long():
            tokens = twin.encode(text, special=True)
        assert tokens == tokenizer.encode(text, special=True)

    def _starts(self, text, tokenizer, _):
        """Counting may stop early, but only past the limit."""
        tokens = tokenizer.encode_start(text, math.inf)
        start = tokenizer.encode_start(text, 3)
        assert start == tokens or (len(start) > 3 and start == tokens[: len(start)])
