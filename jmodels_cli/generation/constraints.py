"""Compiles schemas, tools and users' grammars through llguidance, and follows a text in one."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.chat import text_grammars
from jmodels_cli.chat.forms import Form
from jmodels_cli.chat.grammar import Grammar
from jmodels_cli.chat.json_schema import SchemaError
from jmodels_cli.chat.schemas.decimals import schema_of_class
from jmodels_cli.chat.schemas.normal_form import Branch, normal_form
from jmodels_cli.chat.text_grammars import GrammarError
from jmodels_cli.chat.tools import Tools
from jmodels_cli.generation.repeats import Repeats, Spellings, byte_matcher
from jmodels_cli.system.sandbox import Sandbox, SandboxError
from jmodels_cli.tokenizer import Tokenizer
from jmodels_cli.tokenizer.vocabulary import SpecialTokens

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NOT_TEXT = b"\xff"  # This is llguidance's mark for a token that no grammar's text matches.
_NO_DISTINCT_VALUE = "a JSON schema's uniqueItems or minProperties leaves no value to go on with"


@dataclass(frozen=True)
class Compiled:
    matcher: "LLMatcher"  # It has taken no token yet.
    repeats: Callable[[], Repeats] | None = None


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._sandbox = Sandbox("schemas")
        self._gbnf_sandbox = Sandbox("gbnf")
        self._tried = deque[bytes](maxlen=1024)  # It holds the hashes of grammars that are sound.
        self._vocabularies: dict[tuple[str, ...], LLTokenizer] = {}
        self._spellings: dict[tuple[str, ...], Spellings] = {}

    def close(self) -> None:
        self._sandbox.close()
        self._gbnf_sandbox.close()

    def compile_text(self, name: str, text: str, leads_with_space: bool) -> Compiled:
        """Compiles a user's "regex" or "grammar", as `name` says."""
        text_grammars.check_size(name, text)
        try:
            lark = text_grammars.of_regex(text) if name == "regex" else self._as_lark(text)
            if error := self._try(lark):
                raise GrammarError(f"the {name} is not valid: {_reason(error)}")
        except (RecursionError, SandboxError) as error:
            raise GrammarError(f"the {name} cannot be compiled: {error}") from None
        with blaming_text(name):
            spaced = text_grammars.after_a_space(lark) if leads_with_space else lark
            return Compiled(self._matcher(spaced, ()))

    def compile(self, schema: object, tools: Tools | None) -> Compiled:
        """`schema` is the answer's. It is a dict, JSON text, a Pydantic class, or None."""
        if isinstance(schema, type):
            schema = schema_of_class(schema)
        answer = None
        if schema is not None:
            with blaming(of_tools=False):
                given = json.loads(schema) if isinstance(schema, str) else schema
                if not isinstance(given, dict):
                    raise ValueError("it must be an object")
                answer = normal_form(given, self._has_text)
                compiled = self._compiled(lambda grammar: grammar.json(answer), None)
        if tools:
            with blaming(of_tools=True):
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

        with suppress(SchemaError), blaming(of_tools=True):
            return holding(tools.schemas)
        with suppress(SchemaError), blaming(of_tools=True):
            return holding(tools.enforceable(self._has_text))
        with blaming(of_tools=True):
            return holding(())

    def _compiled(
        self, start: Callable[[Grammar], str], form: Form | None, forces_tokens: bool = True
    ) -> Compiled:
        grammar = Grammar(forces_tokens)
        marks = form.tokens if form else ()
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
        text = grammar.text(grammar.json(branch))
        self._try(text)
        return has_sentence(text)

    def _as_lark(self, grammar: str) -> str:
        if not text_grammars.is_gbnf(grammar):
            return grammar
        lark: str = self._gbnf_sandbox.run(text_grammars.plain_gbnf(grammar))
        whole = text_grammars.as_one_terminal(lark)
        return whole if whole and not self._try(whole) else lark

    def _try(self, grammar: str) -> str:
        """Returns llguidance's error, if any. Only a success is remembered, since a trial can fail
        by bad luck."""
        if (digest := hashlib.sha256(grammar.encode()).digest()) in self._tried:
            return ""
        error: str = self._sandbox.run(grammar)
        if not error:
            self._tried.append(digest)
        return error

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
def blaming(of_tools: bool) -> Iterator[None]:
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


@contextmanager
def blaming_text(name: str) -> Iterator[None]:
    """Makes a failure that of the user's "regex" or "grammar"."""
    try:
        yield
    except (SandboxError, SchemaError) as error:
        reason = str(error).partition(": ")[2] or str(error)
        raise GrammarError(f"the {name} cannot be applied: {reason}") from None


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise SchemaError(f"the JSON schema cannot be applied: {_reason(matcher.get_error())}")


def _reason(error: str) -> str:
    # What follows this mark is the parser's state, with the reply so far.
    return " ".join(error.partition("<state>")[0].split())[:300]


class _Pieces:
    """A tokenizer as llguidance wants one. To it, the marks of tool calls are ordinary text, and
    text that a grammar forces is encoded with their tokens."""

    def __init__(self, tokenizer: Tokenizer, marks: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        self.eos_token_id = min(vocabulary.ends)
        self.bos_token_id = None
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
        return encode_with_marks(self._tokenizer, self._marks, text.decode())


def encode_with_marks(tokenizer: Tokenizer, marks: SpecialTokens, text: str) -> list[int]:
    parts = marks.split(text)
    return [t for p in parts for t in ([p] if isinstance(p, int) else tokenizer.encode_fragment(p))]
