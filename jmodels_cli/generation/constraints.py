"""Keeps a reply within a JSON schema or the grammar of its tools, through llguidance, and its
thinking within a budget."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.chat.grammar import JSON_LAYOUT
from jmodels_cli.chat.json_schema import SchemaError, enforceable
from jmodels_cli.chat.replies import Reply, Syntax
from jmodels_cli.chat.tools import Tools
from jmodels_cli.engine.native import Floats
from jmodels_cli.system.sandbox import Sandbox, SandboxError
from jmodels_cli.tokenizer import Tokenizer
from jmodels_cli.tokenizer.vocabulary import SpecialTokens

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# When a call is demanded, this many tokens are kept for it, or else half of all that may come.
CALL_RESERVE = 1024
_NOT_TEXT = b"\xff"  # This is llguidance's mark for a token that no grammar's text matches.


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._sandbox = tokenizer, Sandbox("schemas")
        self._tried = deque[bytes](maxlen=64)  # It holds the hashes of grammars that are safe.
        self._vocabularies: dict[tuple[str, ...], LLTokenizer] = {}

    def close(self) -> None:
        self._sandbox.close()

    def compile(self, schema: object, tools: Tools | None) -> "LLMatcher":
        """`schema` is the answer's. It is a dict, the same as JSON text, or None."""
        from llguidance import LLMatcher

        answer = None
        if schema is not None:
            with _blaming(of_tools=False):
                answer = json.loads(schema) if isinstance(schema, str) else schema
                if not isinstance(answer, dict):
                    raise ValueError("it must be an object")
                answer = enforceable(answer)
                text = json.dumps(answer, allow_nan=False)
                matcher = self._matcher(LLMatcher.grammar_from_json_schema(text, JSON_LAYOUT), ())
        if tools:
            with _blaming(of_tools=True):
                matcher = self._matcher(tools.grammar(answer), tools.form.tokens)
        return matcher

    def guidance(self, tools: Tools) -> "LLMatcher | None":
        """Nothing was promised of these calls, so a schema that cannot be enforced is no error."""
        with suppress(SchemaError), _blaming(of_tools=True):
            return self._matcher(tools.guidance(), tools.form.tokens)
        return None

    def _matcher(self, grammar: str, marks: tuple[str, ...]) -> "LLMatcher":
        from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

        if (digest := hashlib.sha256(grammar.encode()).digest()) not in self._tried:
            self._sandbox.run(grammar)
            self._tried.append(digest)
        if marks not in self._vocabularies:
            if not (ends := sorted(self.tokenizer.vocabulary.ends)):
                raise SchemaError("a JSON schema needs a model with a token to end its text with")
            pieces = TokenizerWrapper(_Pieces(self.tokenizer, ends[0], marks))
            self._vocabularies[marks] = LLTokenizer(pieces, eos_token=ends)
        matcher = LLMatcher(self._vocabularies[marks], grammar, log_level=0)
        _check(matcher)
        return matcher


@contextmanager
def _blaming(of_tools: bool) -> Iterator[None]:
    try:
        try:
            yield
        except SandboxError as error:
            raise SchemaError(f"the JSON schema cannot be compiled: {error}") from None
        except (
            AttributeError,
            LookupError,
            OverflowError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise SchemaError(f"the JSON schema is not valid: {error}") from None
    except SchemaError as error:
        error.of_tools = of_tools
        raise


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        reason = " ".join(matcher.get_error().split())[:300]
        raise SchemaError(f"the JSON schema cannot be applied: {reason}")


class _Pieces:
    """A tokenizer as llguidance wants one. To it, the marks of tool calls are ordinary text, and
    text that a grammar forces is encoded with their tokens."""

    def __init__(self, tokenizer: Tokenizer, end: int, marks: tuple[str, ...]) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, end, None
        vocabulary = tokenizer.vocabulary
        self.tokens = [tokenizer.piece(t) or _NOT_TEXT + p for t, p in enumerate(vocabulary.pieces)]
        ids = {
            mark: vocabulary.ids[mark.encode()] for mark in marks if mark.encode() in vocabulary.ids
        }
        ids = {mark: token for mark, token in ids.items() if token not in vocabulary.ends}
        self._marks = SpecialTokens(ids, set())
        for mark, token in ids.items():
            self.tokens[token] = mark.encode()
        for token in vocabulary.ends:
            self.tokens[token] = _NOT_TEXT + vocabulary.pieces[token]

    def __call__(self, text: bytes) -> list[int]:
        return _encode(self._tokenizer, self._marks, text.decode())


def _encode(tokenizer: Tokenizer, marks: SpecialTokens, text: str) -> list[int]:
    parts = marks.split(text)
    return [t for p in parts for t in ([p] if isinstance(p, int) else tokenizer.encode_fragment(p))]


class Guide:
    """Says which tokens may come next in one reply of up to `most` tokens. Thinking is free, and a
    grammar holds from where it ends."""

    def __init__(
        self, compiler: GrammarCompiler, syntax: Syntax, reply: Reply, schema: object, most: int
    ) -> None:
        self._tokenizer, self._syntax, self._reply = compiler.tokenizer, syntax, reply
        tools = syntax.tools
        self._tools = tools if tools and (tools.needs_grammar or schema is not None) else None
        self.has_grammar = schema is not None or self._tools is not None
        self._matcher = compiler.compile(schema, self._tools) if self.has_grammar else None
        # This grammar is taken up afresh whenever the model begins a call.
        is_guided = tools and tools.needs_guidance and not self.has_grammar
        self._guidance = compiler.guidance(tools) if tools and is_guided else None
        self._guided_from: int | None = None
        self.ends = self._tokenizer.vocabulary.ends | syntax.ends
        self._left, self._reserve = most, min(CALL_RESERVE, most // 2)
        self._forced = deque[int]()
        self.thinking_tokens, self._was_thinking = 0, False
        self._opener = None  # This token may open the thinking, as the very first.
        if self._tools and syntax.thinking and syntax.may_think and not reply.thinking:
            self._opener = self._tokenizer.vocabulary.ids.get(syntax.thinking.opener.encode())

    @property
    def is_complete(self) -> bool:
        return self.has_grammar and self._matcher is not None and self._matcher.is_stopped()

    def mask(self, logits: Floats) -> Floats:
        """Returns the logits, with minus infinity for the tokens that may not come."""
        self._plan()
        self._guide_call()
        if self._forced:
            allowed = np.arange(len(logits)) == self._forced[0]
            return np.where(allowed, np.float32(0), np.float32(-np.inf))
        if self._matcher and self._reply.thinking:
            logits[list(self.ends)] = -np.inf  # The answer is still to come.
        elif self._matcher:
            logits = np.where(
                self._allowed(self._matcher, len(logits)), logits, np.float32(-np.inf)
            )
        return logits

    def forced_tokens(self) -> list[int]:
        """Returns next tokens that are the only ones allowed, whatever the logits."""
        if self._forced or self._reply.thinking or not self._matcher or self._matcher.is_stopped():
            return list(self._forced)
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        """Takes a token that does not end the reply, before the reply's parser does."""
        opener, self._opener = self._opener, None
        self._left -= 1
        self.thinking_tokens += self._reply.thinking
        if self._forced:
            self._forced.popleft()
        elif token == opener and self._syntax.thinking:
            self._forced += self._encoded(self._syntax.thinking.label)
        elif self._matcher and not self._reply.thinking:
            self._matcher.consume_token(token)
            self._check(self._matcher)

    def _plan(self) -> None:
        """Closes thinking that has used up its tokens, and pads it as the template does."""
        style, budget, tools = self._syntax.thinking, self._syntax.thinking_budget, self._tools
        if self._forced or not style:
            return
        is_spent = budget is not None and self.thinking_tokens >= budget
        if self._reply.thinking:
            if is_spent or (tools and tools.must_call and self._left <= self._reserve):
                self._forced += self._encoded(style.edge + style.closer)
        elif self._was_thinking and tools:
            self._forced += self._encoded(style.padding)
        elif self._was_thinking and style.answer_opener and (self.has_grammar or is_spent):
            opener = "" if self._syntax.tools else style.answer_opener
            self._forced += self._encoded(style.padding + opener)
        self._was_thinking = self._reply.thinking

    def _guide_call(self) -> None:
        if not self._guidance:
            return
        if self._matcher and self._matcher.is_stopped():
            self._matcher = None
        if not self._matcher and self._reply.call_start not in (None, self._guided_from):
            self._guided_from, matcher = self._reply.call_start, self._guidance.deep_copy()
            # The token that completed the opener may have gone on, even past what is allowed.
            tokens = self._encoded(self._reply.call_text())
            if matcher.try_consume_tokens(tokens) == len(tokens) and not matcher.is_stopped():
                self._matcher = matcher

    def _encoded(self, text: str) -> list[int]:
        ids = self._tokenizer.vocabulary.ids
        marks = {mark.decode(): ids[mark] for mark in self._syntax.marks() if mark in ids}
        return _encode(self._tokenizer, SpecialTokens(marks, set()), text)

    def _allowed(self, matcher: "LLMatcher", count: int) -> NDArray[np.bool_]:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        self._check(matcher)
        allowed = np.unpackbits(mask, count=count, bitorder="little").view(bool)
        may_end = matcher.is_accepting()
        if may_end and self._reply.calls and self._left <= self._reserve:
            allowed[:] = False  # A further call might be cut short.
        allowed[list(self.ends)] = may_end
        if self._opener is not None:
            allowed[self._opener] = True
        return allowed

    def _check(self, matcher: "LLMatcher") -> None:
        if matcher.is_error():
            with _blaming(of_tools=self._tools is not None):
                _check(matcher)
