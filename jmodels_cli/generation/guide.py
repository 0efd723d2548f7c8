"""Keeps a reply within its schema, grammar, choices or tools, and its thinking within a budget."""

from collections import deque
from contextlib import AbstractContextManager, suppress

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.chat.json_schema import SchemaError
from jmodels_cli.chat.replies import Reply, Syntax
from jmodels_cli.chat.text_grammars import GrammarError
from jmodels_cli.engine.native import Floats
from jmodels_cli.generation.constraints import (
    GrammarCompiler,
    Matcher,
    blaming,
    blaming_text,
    encode_with_marks,
)
from jmodels_cli.options import Options, constraint_of
from jmodels_cli.tokenizer.vocabulary import SpecialTokens

# When a call is demanded, this many tokens are kept for it, or else half of all that may come.
CALL_RESERVE = 1024


class Guide:
    """Says which tokens may come next in one reply of up to `most` tokens. Thinking is free, and a
    grammar holds from where it ends."""

    def __init__(
        self, compiler: GrammarCompiler, syntax: Syntax, reply: Reply, options: Options, most: int
    ) -> None:
        self._tokenizer = compiler.tokenizer
        self._syntax = syntax
        self._reply = reply
        tools = syntax.tools
        constraint = constraint_of(options)
        self._tools = tools if tools and (tools.needs_grammar or constraint) else None
        self.has_grammar = bool(constraint or self._tools)
        # It names a constraint on the answer's plain text.
        self._text_constraint = None if constraint == "json_schema" else constraint
        self._has_chosen = False
        self._matcher: Matcher | None = None
        if self._text_constraint and tools:
            raise GrammarError(f"{constraint} cannot be given together with tools")
        if constraint in ("regex", "grammar"):
            text = options["regex"] or options["grammar"] or ""
            self._matcher = Matcher(
                compiler.compile_text(constraint, text, syntax.answer_has_space)
            )
        elif self.has_grammar and constraint != "choices":
            self._matcher = Matcher(compiler.compile(options["json_schema"], self._tools))
        # This grammar is taken up afresh whenever the model begins a call.
        is_guided = tools and tools.needs_guidance and not self.has_grammar
        self._guidance = compiler.guidance(tools) if tools and is_guided else None
        self._guided_from: int | None = None
        self.ends = self._tokenizer.vocabulary.ends | syntax.ends
        self._left = most
        self._reserve = min(CALL_RESERVE, most // 2)
        self._forced = deque[int]()
        self.thinking_tokens = 0
        self._was_thinking = False
        self._opener = None  # This token may open the thinking, as the very first.
        if self._tools and syntax.thinking and syntax.may_think and not reply.thinking:
            self._opener = self._tokenizer.vocabulary.ids.get(syntax.thinking.opener.encode())

    @property
    def is_complete(self) -> bool:
        if self._has_chosen:
            return not self._forced
        return self.has_grammar and self._matcher is not None and self._matcher.is_complete

    def awaits_choice(self) -> bool:
        """Says whether the answer begins with the next token, and is one of several choices."""
        if self._text_constraint != "choices":
            return False
        self._plan()
        return not (self._forced or self._reply.thinking)

    def choose(self, tokens: list[int]) -> None:
        self._forced += tokens
        self._has_chosen = True

    def mask(self, logits: Floats) -> Floats:
        """Returns the logits, with minus infinity for the tokens that may not come."""
        self._plan()
        self._guide_call()
        if self._forced:
            allowed = np.arange(len(logits)) == self._forced[0]
            return np.where(allowed, np.float32(0), np.float32(-np.inf))
        if (self._matcher or self.has_grammar) and self._reply.thinking:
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
        opener = self._opener
        self._opener = None
        self._left -= 1
        if self._reply.thinking:
            self.thinking_tokens += 1
        if self._forced:
            self._forced.popleft()
        elif token == opener and self._syntax.thinking:
            self._forced += self._encoded(self._syntax.thinking.label)
        elif self._matcher and not self._reply.thinking:
            with self._blaming():
                self._matcher.advance(token)

    def _plan(self) -> None:
        """Closes thinking that has used up its tokens, and pads it as the template does."""
        style = self._syntax.thinking
        budget = self._syntax.thinking_budget
        tools = self._tools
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
        elif self._was_thinking and self._text_constraint:
            self._forced += self._encoded(style.padding)
        self._was_thinking = self._reply.thinking

    def _guide_call(self) -> None:
        if not self._guidance:
            return
        if self._matcher and self._matcher.is_complete:
            self._matcher = None
        if not self._matcher and self._reply.call_start not in (None, self._guided_from):
            self._guided_from = self._reply.call_start
            matcher = Matcher(self._guidance)
            # The token that completed the opener may have gone on, even past what is allowed.
            with suppress(SchemaError):
                for token in self._encoded(self._reply.call_text()):
                    matcher.advance(token)
                self._matcher = None if matcher.is_complete else matcher

    def _blaming(self) -> AbstractContextManager[None]:
        if self._text_constraint:
            return blaming_text(self._text_constraint)
        return blaming(of_tools=self._syntax.tools is not None)

    def _encoded(self, text: str) -> list[int]:
        ids = self._tokenizer.vocabulary.ids
        marks = {mark.decode(): ids[mark] for mark in self._syntax.marks() if mark in ids}
        return encode_with_marks(self._tokenizer, SpecialTokens(marks), text)

    def _allowed(self, matcher: Matcher, count: int) -> NDArray[np.bool_]:
        with self._blaming():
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
