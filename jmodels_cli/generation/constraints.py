"""Keeps a reply within a JSON schema or the grammar of its tools, through llguidance, and its
thinking within a budget."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.chat.forms import Form
from jmodels_cli.chat.grammar import Grammar
from jmodels_cli.chat.json_schema import SchemaError
from jmodels_cli.chat.replies import Reply, Syntax
from jmodels_cli.chat.schemas.decimals import schema_of_class
from jmodels_cli.chat.schemas.normal_form import Branch, normal_form
from jmodels_cli.chat.tools import Tools
from jmodels_cli.engine.native import Floats
from jmodels_cli.generation.repeats import Repeats, Spellings, byte_matcher
from jmodels_cli.system.sandbox import Sandbox, SandboxError
from jmodels_cli.tokenizer import Tokenizer
from jmodels_cli.tokenizer.vocabulary import SpecialTokens

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# When a call is demanded, this many tokens are kept for it, or else half of all that may come.
CALL_RESERVE = 1024
_NOT_TEXT = b"\xff"  # This is llguidance's mark for a token that no grammar's text matches.
_NO_DISTINCT_VALUE = "a JSON schema's uniqueItems or minProperties leaves no value to go on with"


@dataclass(frozen=True)
class Compiled:
    matcher: "LLMatcher"  # It has taken no token yet.
    repeats: Callable[[], Repeats] | None = None


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._sandbox = tokenizer, Sandbox("schemas")
        self._tried = deque[bytes](maxlen=1024)  # It holds the hashes of grammars that are safe.
        self._vocabularies: dict[tuple[str, ...], LLTokenizer] = {}
        self._spellings: dict[tuple[str, ...], Spellings] = {}

    def close(self) -> None:
        self._sandbox.close()

    def compile(self, schema: object, tools: Tools | None) -> Compiled:
        """`schema` is the answer's. It is a dict, JSON text, a Pydantic class, or None."""
        if isinstance(schema, type):
            schema = schema_of_class(schema)
        answer = None
        if schema is not None:
            with _blaming(of_tools=False):
                given = json.loads(schema) if isinstance(schema, str) else schema
                if not isinstance(given, dict):
                    raise ValueError("it must be an object")
                answer = normal_form(given, self._has_text)
                compiled = self._compiled(lambda grammar: grammar.json(answer), None)
        if tools:
            with _blaming(of_tools=True):
                compiled = self._compiled(
                    lambda grammar: tools.reply(grammar, self._has_text, answer), tools.form
                )
        return compiled

    def guidance(self, tools: Tools) -> Compiled:
        """Nothing was promised of these calls, so a tool whose schema cannot be enforced takes any
        arguments. The model keeps its own choice of tokens."""

        def holding(held: Container[str]) -> Compiled:
            return self._compiled(
                lambda grammar: tools.guidance(grammar, self._has_text, held),
                tools.form,
                forces_tokens=False,
            )

        with suppress(SchemaError), _blaming(of_tools=True):
            return holding(tools.schemas)
        with suppress(SchemaError), _blaming(of_tools=True):
            return holding(tools.enforceable(self._has_text))
        with _blaming(of_tools=True):
            return holding(())

    def _compiled(
        self, start: Callable[[Grammar], str], form: Form | None, forces_tokens: bool = True
    ) -> Compiled:
        grammar, marks = Grammar(forces_tokens), form.tokens if form else ()
        matcher = self._matcher(grammar.text(start(grammar)), marks)
        if not grammar.forbids_repeats:
            return Compiled(matcher)
        if marks not in self._spellings:
            self._spellings[marks] = Spellings(_Pieces(self.tokenizer, marks).tokens)
        # Probes add no nesting and no pattern, so this grammar needs no trial of its own.
        probed = Grammar(forces_tokens=False, has_probes=True)
        text = probed.text(start(probed))
        quote = form.quote if form else ""
        return Compiled(matcher, lambda: Repeats(text, self._spellings[marks], quote))

    def _has_text(self, branch: Branch) -> bool:
        grammar = Grammar(forces_tokens=False)
        self._try(text := grammar.text(grammar.json(branch)))
        return has_sentence(text)

    def _try(self, grammar: str) -> None:
        """Only a success is remembered, since a trial can fail by bad luck."""
        if (digest := hashlib.sha256(grammar.encode()).digest()) not in self._tried:
            self._sandbox.run(grammar)
            self._tried.append(digest)

    def _matcher(self, grammar: str, marks: tuple[str, ...]) -> "LLMatcher":
        from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

        self._try(grammar)
        if marks not in self._vocabularies:
            if not (ends := sorted(self.tokenizer.vocabulary.ends)):
                raise SchemaError("a JSON schema needs a model with a token to end its text with")
            pieces = TokenizerWrapper(_Pieces(self.tokenizer, marks))
            self._vocabularies[marks] = LLTokenizer(pieces, eos_token=ends)
        matcher = LLMatcher(self._vocabularies[marks], grammar, log_level=0)
        _check(matcher)
        return matcher


class Matcher:
    """Follows one text through a grammar. Its methods raise a SchemaError where it is stuck."""

    def __init__(self, compiled: Compiled) -> None:
        self._matcher = compiled.matcher.deep_copy()
        self._repeats = compiled.repeats() if compiled.repeats else None

    def twin(self) -> "Matcher":
        """Returns one that goes on from here by itself, and allows repeats."""
        return Matcher(Compiled(self._matcher))

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def forced_tokens(self) -> list[int]:
        return [] if self.is_complete else self._matcher.compute_ff_tokens()

    def allowed(self, count: int) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        allowed = np.unpackbits(mask, count=count, bitorder="little").view(bool)
        if self._repeats:
            allowed[self._repeats.forbidden()] = False
            if not allowed.any():
                raise SchemaError(_NO_DISTINCT_VALUE)
        return allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher)
        if self._repeats and not self._repeats.advance(token):
            raise SchemaError(_NO_DISTINCT_VALUE)


def has_sentence(grammar: str) -> bool:
    """Says whether a grammar of one terminal matches any text."""
    matcher = byte_matcher(grammar)
    matcher.compute_bitmask()
    if matcher.get_error().startswith("NoExtension"):
        return False
    _check(matcher)
    return True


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
        # What follows this mark is the parser's state, with the reply so far.
        reason = " ".join(matcher.get_error().partition("<state>")[0].split())[:300]
        raise SchemaError(f"the JSON schema cannot be applied: {reason}")


class _Pieces:
    """A tokenizer as llguidance wants one. To it, the marks of tool calls are ordinary text, and
    text that a grammar forces is encoded with their tokens."""

    def __init__(self, tokenizer: Tokenizer, marks: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        self.eos_token_id, self.bos_token_id = min(vocabulary.ends), None
        self.tokens = [tokenizer.piece(t) or _NOT_TEXT + p for t, p in enumerate(vocabulary.pieces)]
        ids = {
            mark: vocabulary.ids[mark.encode()] for mark in marks if mark.encode() in vocabulary.ids
        }
        ids = {mark: token for mark, token in ids.items() if token not in vocabulary.ends}
        self._marks = SpecialTokens(ids)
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
        self._matcher = Matcher(compiler.compile(schema, self._tools)) if self.has_grammar else None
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
        return self.has_grammar and self._matcher is not None and self._matcher.is_complete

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
        if self._forced or self._reply.thinking or not self._matcher:
            return list(self._forced)
        return self._matcher.forced_tokens()

    def lookahead(self) -> "Lookahead | None":
        """Returns None where any token may come."""
        if not self._matcher or self._reply.thinking or self._matcher.is_complete:
            return None
        return Lookahead(self._matcher.twin(), len(self._tokenizer.vocabulary))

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
            with _blaming(of_tools=self._syntax.tools is not None):
                self._matcher.advance(token)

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
        if self._matcher and self._matcher.is_complete:
            self._matcher = None
        if not self._matcher and self._reply.call_start not in (None, self._guided_from):
            self._guided_from, matcher = self._reply.call_start, Matcher(self._guidance)
            # The token that completed the opener may have gone on, even past what is allowed.
            with suppress(SchemaError):
                for token in self._encoded(self._reply.call_text()):
                    matcher.advance(token)
                self._matcher = None if matcher.is_complete else matcher

    def _encoded(self, text: str) -> list[int]:
        ids = self._tokenizer.vocabulary.ids
        marks = {mark.decode(): ids[mark] for mark in self._syntax.marks() if mark in ids}
        return _encode(self._tokenizer, SpecialTokens(marks), text)

    def _allowed(self, matcher: Matcher, count: int) -> NDArray[np.bool_]:
        with _blaming(of_tools=self._syntax.tools is not None):
            allowed = matcher.allowed(count)
        may_end = matcher.may_end
        if may_end and self._reply.calls and self._left <= self._reserve:
            allowed[:] = False  # A further call might be cut short.
        allowed[list(self.ends)] = may_end
        if self._opener is not None:
            allowed[self._opener] = True
        return allowed


class Lookahead:
    """Follows guesses through a copy of a reply's grammar. It knows nothing of the guide's other
    rules, which can only cost a miss."""

    def __init__(self, matcher: Matcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    def allowed(self) -> NDArray[np.bool_]:
        try:
            return self._matcher.allowed(self._size)
        except SchemaError:  # The guide will say so, if the guesses were right.
            return np.zeros(self._size, bool)

    def advance(self, token: int) -> bool:
        """Says whether to guess on. Several forced tokens go faster as a draft."""
        try:
            self._matcher.advance(token)
        except SchemaError:
            return False
        return not self._matcher.is_complete and len(self._matcher.forced_tokens()) < 2
