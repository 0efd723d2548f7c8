"""A reply's accounts: its tokens as they are picked, their probabilities, and its text."""

from itertools import takewhile

import numpy as np

from jmodels_cli.chat.replies import Part, Reply
from jmodels_cli.chat.templates import Prompt
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.softmax import Distribution
from jmodels_cli.generation.constraints import Guide, Lookahead
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.result import FinishReason, TokenLogProbabilities
from jmodels_cli.generation.sampling import Sampler, log_probabilities
from jmodels_cli.options import Options


class Answer:
    """Turns rows of logits into a reply. It computes none, and holds no sequence."""

    def __init__(self, model: LoadedModel, prompt: Prompt, options: Options) -> None:
        """The `options` are checked ones."""
        self._tokenizer = tokenizer = model.tokenizer
        self._kernels = model.device.kernels
        most = min(options["max_tokens"], model.context.room_after(prompt.tokens))
        self.tokens = list(prompt.tokens)  # The reply's tokens are added to the prompt's.
        self.most_tokens = len(self.tokens) + most

        tokenizer.checked(options["logit_bias"])
        self.sampler = Sampler.of(options, len(prompt.tokens))
        stops, schema = options["stop"], options["json_schema"]
        controls = (part for stop in stops for part in tokenizer.control.split(stop))
        spellings = {tokenizer.vocabulary.spelling(t) for t in controls if isinstance(t, int)}
        self.reply = Reply(prompt.syntax, stops, sorted(spellings), is_json=schema is not None)
        self.guide = Guide(model.grammars, prompt.syntax, self.reply, schema, most)
        ignores_ends = options["ignore_eos"] and not self.guide.has_grammar
        self._ends = set() if ignores_ends else set(self.guide.ends)
        self._marks = prompt.syntax.marks()
        self._skips_special = options["skip_special_tokens"]
        self.parts: list[Part] = []

        self._alternatives = options["logprobs"]  # None asks for no log-probabilities.
        self.logprobs: list[TokenLogProbabilities] = []
        self.prompt_logprobs: list[TokenLogProbabilities] = []
        self.ending_logprobs: TokenLogProbabilities | None = None  # They are the end token's.

    def score(self, logits: Floats, token: int) -> None:
        """Notes the probability of a prompt's token, given the logits that came before it."""
        distribution = Distribution(self._kernels, logits[: len(self._tokenizer.vocabulary)])
        self.prompt_logprobs.append(log_probabilities(distribution, token, self._alternatives or 0))

    def take(self, logits: Floats) -> FinishReason | None:
        """Picks the next token, and says why the reply ends there, if it does."""
        token = self._pick(logits)
        if token in self._ends:
            return "stop"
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
        token = self.sampler.pick(self._kernels, self.guide.mask(logits), self.tokens)
        if token not in self._ends:
            self.guide.advance(token)
        if unbiased:
            entry = log_probabilities(unbiased, token, self._alternatives or 0)
            if token in self._ends:
                self.ending_logprobs = entry
            else:
                self.logprobs.append(entry)
        return token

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
