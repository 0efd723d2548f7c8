"""Keeps an answer within a JSON schema, through llguidance."""

import json
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jmodels_cli.engine.native import Floats
from jmodels_cli.errors import JModelsError
from jmodels_cli.system.sandbox import Sandbox, SandboxError
from jmodels_cli.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NOT_TEXT = b"\xff"  # This is llguidance's mark for a token that no grammar's text matches.


class SchemaError(JModelsError):
    pass


class Constraint:
    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._check()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def apply(self, logits: Floats) -> Floats:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:300]
            raise SchemaError(f"the JSON schema cannot be applied: {reason}")


class SchemaCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._sandbox, self._last_tried = Sandbox("schemas"), ""

    def close(self) -> None:
        self._sandbox.close()

    def compile(self, schema: object) -> Constraint:
        """`schema` is a dict, or the same as JSON text."""
        from llguidance import LLMatcher

        try:
            parsed = json.loads(schema) if isinstance(schema, str) else schema
            if not isinstance(parsed, dict):
                raise ValueError("it must be an object")
            # On one line, since a weak model can go on with free white space for ever.
            grammar = LLMatcher.grammar_from_json_schema(
                json.dumps(parsed, allow_nan=False),
                {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            )
            if grammar != self._last_tried:
                self._sandbox.run(grammar)
                self._last_tried = grammar
        except SandboxError as error:
            raise SchemaError(f"the JSON schema cannot be compiled: {error}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise SchemaError(f"the JSON schema is not valid: {error}") from None
        return Constraint(LLMatcher(self._vocabulary, grammar, log_level=0))

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        ends = sorted(self._tokenizer.vocabulary.ends)
        if not ends:
            raise SchemaError("a JSON schema needs a model that has a token to end its text with")
        return LLTokenizer(TokenizerWrapper(_Pieces(self._tokenizer, ends[0])), eos_token=ends)


class _Pieces:
    """A tokenizer as llguidance wants one."""

    def __init__(self, tokenizer: Tokenizer, end: int) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, end, None
        vocabulary = tokenizer.vocabulary
        self.tokens = [tokenizer.piece(t) or _NOT_TEXT + p for t, p in enumerate(vocabulary.pieces)]
        for token in vocabulary.ends:
            self.tokens[token] = _NOT_TEXT + vocabulary.pieces[token]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_fragment(text.decode())
