"""A reply's accounts: its tokens as they are picked, their probabilities, and its text."""

from itertools import takewhile

import numpy as np

from jmodels_cli.chat.replies import Part, Reply
from jmodels_cli.chat.templates import Prompt
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.softmax import Distribution
from jmodels_cli.generation.choices import Choices, Try
from jmodels_cli.generation.guide import Guide, Lookahead
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.result import FinishReason, TokenLogProbabilities
from jmodels_cli.generation.sampling import Sampler, log_probabilities
from jmodels_cli.options import Options, constraint_of


class Answer:
    """Turns rows of logits into a reply. It computes none, and holds no sequence."""

    def __init__(self, model: LoadedModel, prompt: Prompt, options: Options) -> None:
        """The `options` are checked ones."""
        self._tokenizer = tokenizer = model.tokenizer
        self._kernels = model.device.kernels
        room = model.context.room_after(prompt.tokens)
        most = min(options["max_tokens"], room)
        self.tokens = list(prompt.tokens)  # The reply's tokens are added to the prompt's.
        self.most_tokens = len(self.tokens) + most
        self._least_tokens = len(self.tokens) + options["min_tokens"]

        tokenizer.checked([*options["logit_bias"], *options["stop_token_ids"]])
        self.sampler = Sampler.of(options, len(prompt.tokens))
        stops = options["stop"]
        controls = (part for stop in stops for part in tokenizer.control.split(stop))
        spellings = {tokenizer.vocabulary.spelling(t) for t in controls if isinstance(t, int)}
        is_constrained = constraint_of(options) is not None
        self.reply = Reply(prompt.syntax, stops, sorted(spellings), is_constrained)
        self.guide = Guide(model.grammars, prompt.syntax, self.reply, options, most)
        ignores_ends = options["ignore_eos"] and not self.guide.has_grammar
        self._ends = {*(() if ignores_ends else self.guide.ends), *options["stop_token_ids"]}
        self.choices = None
        if texts := options["choices"]:
            is_turn = prompt.syntax.thinking is not None  # Only a plain prompt has no style.
            ends = self.guide.ends if is_turn else ()
            self.choices = Choices(texts, tokenizer, prompt.syntax.answer_has_space, ends, room)
        self._context_size = model.context.size
        self._marks = prompt.syntax.marks()
        self._skips_special = (
            options["skip_special_tokens"] and not tokenizer.vocabulary.writes_tags
        )
        self.parts: list[Part] = []

        self._alternatives = options["logprobs"]  # None asks for no log-probabilities.
        self.logprobs: list[TokenLogProbabilities] = []
        self.prompt_logprobs: list[TokenLogProbabilities] = []
        self.ending_logprobs: TokenLogProbabilities | None = None  # They are the end token's.

    def score(self, logits: Floats, token: int) -> None:
        """Notes the probability of a prompt's token, given the logits that came before it."""
        distribution = Distribution(self._kernels, logits[: len(self._tokenizer.vocabulary)])
        self.prompt_logprobs.append(log_probabilities(distribution, token, self._alternatives or 0))

    def take(self, logits: Floats, attempt: Try) -> FinishReason | None:
        """Picks the next token, and says why the reply ends there, if it does."""
        if self.choices and self.guide.awaits_choice():
            if len(self.tokens) + self.choices.longest > self._context_size:
                return "length"  # Thinking has left no room for a choice.
            chosen = self.choices.pick(self._kernels, logits, attempt, self.sampler, self.tokens)
            self.guide.choose(chosen)
        token = self._pick(logits)
        if token in self._ends:
            return "stop"
        self.reply.arm_stops(len(self.tokens) >= self._least_tokens)
        self.tokens.append(token)
        self._read(token)
        if self.reply.stopped or self.guide.is_complete:
            return "stop"
        return "length" if len(self.tokens) == self.most_tokens else None

    def forced_tokens(self) -> list[int]:
        return self.guide.forced_tokens()

    def lookahead(self) -> Lookahead | None:
        return self.guide.lookahead()

    def before_any_end(self, guesses: list[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self._ends, guesses))

    def finish(self, reason: FinishReason) -> FinishReason:
        """Gives out the text that was held back, which may complete a stop string."""
        self.parts += self.reply.push(b"", last=True, is_cut_short=reason != "stop")
        return "stop" if self.reply.stopped else reason

    def text_of(self, wanted: str) -> str:
        return "".join(piece for kind, piece in self.parts if kind == wanted)

    def _pick(self, logits: Floats) -> int:
        vocabulary = self._tokenizer.vocabulary
        logits = logits[: len(vocabulary)]  # Some models have spare rows, past their last token.
        unbiased = None
        if self._alternatives is not None:
            unbiased = Distribution(self._kernels, logits.copy())
        if vocabulary.suppressed:
            logits[vocabulary.suppressed] = -np.inf
        logits = self.guide.mask(logits)
        if len(self.tokens) < self._least_tokens:
            logits = self._without_ends(logits)
        token = self.sampler.pick(self._kernels, logits, self.tokens)
        if token not in self._ends:
            self.guide.advance(token)
        if unbiased:
            entry = log_probabilities(unbiased, token, self._alternatives or 0)
            if token in self._ends:
                self.ending_logprobs = entry
            else:
                self.logprobs.append(entry)
        return token

    def _without_ends(self, logits: Floats) -> Floats:
        """A grammar may allow nothing but an end, which then stays."""
        masked = logits.copy()
        masked[list(self._ends)] = -np.inf
        return masked if np.isfinite(masked).any() else logits

    def _read(self, token: int) -> None:
        vocabulary = self._tokenizer.vocabulary
        # A mark of thinking or of a tool call reaches the parser even as a control token.
        if (spelling := vocabulary.pieces[token]) in self._marks or (
            token in vocabulary.control and not self._skips_special
        ):
            self.parts += self.reply.push(spelling)
        elif token in vocabulary.control:
            self.parts += self.reply.push_control(vocabulary.spelling(token))
        else:
            self.parts += self.reply.push(self._tokenizer.piece(token))
