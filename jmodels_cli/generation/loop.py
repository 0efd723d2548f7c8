"""The generation loop: `prefill` once, `step` for each token, and `close`."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from itertools import islice, takewhile

import numpy as np

from jmodels_cli.chat.replies import Part, Reply, Syntax
from jmodels_cli.chat.templates import Prompt
from jmodels_cli.engine.device import AbortedError
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.memory import RESERVE
from jmodels_cli.engine.native import DefaultFloatMode, Floats
from jmodels_cli.engine.program import Segment
from jmodels_cli.engine.softmax import Distribution
from jmodels_cli.errors import OutOfMemoryError, mebibytes
from jmodels_cli.generation.constraints import Guide
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.prompt_cache import shared_length
from jmodels_cli.generation.result import FinishReason, Result, TokenLogProbabilities
from jmodels_cli.generation.sampling import Sampler, log_probabilities
from jmodels_cli.generation.scheduler import Request
from jmodels_cli.generation.speculation import Controller
from jmodels_cli.options import Options, checked_options
from jmodels_cli.reporting import log, progress


class Generation(Iterator[Part]):
    """One reply. Nothing is computed until it is asked for, and iterating it calls `step`."""

    def __init__(self, model: LoadedModel, prompt: Prompt, options: Options) -> None:
        room = model.context.room_after(prompt.tokens)
        self._options = options = checked_options(options)
        self._model, self._scheduler = model, model.scheduler
        self._cache = model.prompt_cache if options["prompt_cache"] else None
        self._sampler = Sampler.of(options, len(prompt.tokens))
        most = min(options["max_tokens"], room)
        self.reply, self._ends = self._begin_reply(prompt.syntax, most)

        self.tokens = list(prompt.tokens)  # The reply's tokens are added to the prompt's.
        self.prompt_logprobs: list[TokenLogProbabilities] = []
        self._prompt_length, self.cached_tokens = len(self.tokens), 0
        self._most_tokens = len(self.tokens) + most
        self._request = Request(Sequence(model.kv_layout), self._most_tokens)
        self._controller = None
        if options["speculate"] and (shared := model.speculation):
            self._controller = Controller(shared, self._scheduler, self._request, self._sampler)
        self._logits: deque[Floats] = deque()  # These rows are computed, and no token picked yet.
        self._draft: Segment | None = None  # It has been run, and is not committed yet.
        self._drafted = self._accepted = self._logprobs_read = self._parts_read = 0
        self._logprobs: list[TokenLogProbabilities] = []
        self.ending_logprobs: TokenLogProbabilities | None = None  # They are the end token's.
        self._parts: list[Part] = []
        self._seconds: list[float] = []  # The first entry is the prefill's, and then each step's.
        self._lock = threading.RLock()
        self.finish_reason: FinishReason | None = None

    def prefill(self) -> None:
        """Computes the prompt, from the longest prefix that the prompt cache has."""
        with self._lock, DefaultFloatMode():
            if self._seconds or self.finish_reason:
                return
            start, has_room = time.perf_counter(), len(self.tokens) < self._most_tokens
            try:
                if has_room or self._options["prompt_logprobs"]:
                    self._compute_prompt()
                self._seconds.append(time.perf_counter() - start)
                if not has_room:
                    self._finish("length")
            except AbortedError:
                self._finish("abort")
            except BaseException:
                self.close()
                raise

    def step(self) -> list[Part]:
        """Picks one token, and returns the text that it makes certain. A pass over a draft gives
        the logits of several steps, for as long as they pick the draft's tokens."""
        self.prefill()
        with self._lock, DefaultFloatMode():
            if self.finish_reason:
                return []
            start, known = time.perf_counter(), len(self._parts)
            try:
                if self._request.aborted:
                    raise AbortedError
                if not (self._logits and self._follows_draft()):
                    segment = self._next_segment()
                    self._logits = deque(self._scheduler.run(self._request, segment))
                    self._draft = segment if segment.kind == "draft" else None
                token = self._pick(self._logits.popleft())
                self._seconds.append(time.perf_counter() - start)
                if reason := "stop" if token in self._ends else self._append(token):
                    self._finish(reason)
            except AbortedError:
                self._finish("abort")
            except (OutOfMemoryError, MemoryError):
                self._finish("length")
                log.warning(
                    "stopped after %d tokens: there is no memory for a longer context%s",
                    len(self.tokens) - self._prompt_length,
                    self._memory_hint(),
                )
            except BaseException:
                self.close()
                raise
            return self._parts[known:]

    def abort(self) -> None:
        """Makes the thread that reads it stop soon, even in the middle of a prompt."""
        self._scheduler.abort(self._request)

    def close(self) -> None:
        """Ends it now, from any thread. Text that was held back for a stop string is dropped."""
        if not self.finish_reason:
            self.abort()
            with self._lock:
                self._release("abort")

    def __del__(self) -> None:
        # No thread can be reading it, and after a fork its lock may never be free.
        if getattr(self, "_seconds", None):
            self._release("abort")

    def __next__(self) -> Part:
        while self._parts_read == len(self._parts):
            if self.finish_reason:
                raise StopIteration
            self.step()
        self._parts_read += 1
        return self._parts[self._parts_read - 1]

    @property
    def thinking_tokens(self) -> int:
        return self._guide.thinking_tokens

    def new_logprobs(self) -> list[TokenLogProbabilities]:
        """Returns the entries that have come since the last call."""
        entries = self._logprobs[self._logprobs_read :]
        self._logprobs_read += len(entries)
        return entries

    def result(self) -> Result:
        """Generates whatever is left, and describes the whole."""
        while not self.finish_reason:
            self.step()
        self._parts_read = len(self._parts)
        text, reasoning = (
            "".join(piece for kind, piece in self._parts if kind == wanted)
            for wanted in ("text", "reasoning")
        )
        # The first token needs no pass of its own, so it counts as prefill.
        prefill, decode = self._seconds[:2], self._seconds[2:]
        computed, settings = self._prompt_length - self.cached_tokens, self._model.device.settings
        return Result(
            text=text,
            token_ids=self.tokens[self._prompt_length :],
            finish_reason=self.finish_reason,
            prompt_tokens=self._prompt_length,
            cached_tokens=self.cached_tokens,
            load_s=self._model.load_s,
            prefill_tokens_per_s=computed / sum(prefill) if len(prefill) == 2 else None,
            decode_tokens_per_s=len(decode) / sum(decode) if decode else None,
            isa=settings.isa,
            threads=settings.threads,
            seed=self._sampler.seed if self._sampler.temp else None,
            text_sha256=hashlib.sha256(text.encode()).hexdigest(),
            reasoning=reasoning.rstrip(),
            tool_calls=self.reply.tool_calls(),
            logprobs=None if self._options["logprobs"] is None else self._logprobs,
            prompt_logprobs=self.prompt_logprobs if self._options["prompt_logprobs"] else None,
            drafted_tokens=self._drafted,
            acceptance_rate=self._accepted / self._drafted if self._drafted else None,
        )

    def _begin_reply(self, syntax: Syntax, most: int) -> tuple[Reply, set[int]]:
        """Returns the reply's parser, and the tokens that end it."""
        options, tokenizer = self._options, self._model.tokenizer
        tokenizer.checked(options["logit_bias"])
        stops, schema = options["stop"], options["json_schema"]
        controls = (part for stop in stops for part in tokenizer.control.split(stop))
        spellings = {tokenizer.vocabulary.spelling(t) for t in controls if isinstance(t, int)}
        reply = Reply(syntax, stops, sorted(spellings), is_json=schema is not None)
        self._marks = syntax.marks()
        self._guide = Guide(self._model.grammars, syntax, reply, schema, most)
        ignores_ends = options["ignore_eos"] and not self._guide.has_grammar
        return reply, set() if ignores_ends else set(self._guide.ends)

    def _compute_prompt(self) -> None:
        request, cache, end = self._request, self._cache, len(self.tokens)
        prompt, shared, snapshots = np.array(self.tokens, np.int32), 0, []
        self._scheduler.admit(request)
        self._check_prompt_fits()
        with self._scheduler.sharing_prefix(request, prompt) if cache else nullcontext():
            if cache and not self._options["prompt_logprobs"]:  # It holds no logits to score by.
                request.sequence, shared = cache.find(prompt)
            sequence, self.cached_tokens = request.sequence, request.sequence.length
            stops = cache.snapshot_lengths(sequence.length, shared, end) if cache else []
            try:
                with progress("reading the prompt", end - sequence.length, "token") as advance:
                    while sequence.length < end:
                        advance(self._compute_batch(stops[0] if stops else end))
                        if sequence.length in stops[:1]:
                            snapshots.append(sequence.fork(stops.pop(0)))
            finally:
                # A prompt that is cut short keeps what it has, so that a retry gets further.
                if cache and not self._logits:
                    is_worth_it = cache.distances(sequence.length - self.cached_tokens)
                    snapshots = [*snapshots, sequence] if is_worth_it else []
                if cache and snapshots:
                    cache.keep(prompt, snapshots)

    def _check_prompt_fits(self) -> None:
        """Nobody should wait for minutes to learn that a prompt leaves no reply."""
        needed = self._model.kv_layout.size(len(self.tokens)) + RESERVE
        if needed > (free := self._model.device.memory.obtainable()):
            raise OutOfMemoryError(
                f"a prompt of {len(self.tokens)} tokens needs {mebibytes(needed)} of memory, "
                f"and {mebibytes(free)} is available{self._memory_hint()}"
            )

    def _memory_hint(self) -> str:
        return "" if self._model.numerics.int8_cache else "; --kv-type q8 takes about half"

    def _compute_batch(self, end: int) -> int:
        """Runs the next batch of the prompt, up to `end` at most, and returns its length."""
        sequence, scores = self._request.sequence, self._options["prompt_logprobs"]
        first = sequence.length
        tokens = self.tokens[first : min(first + self._model.device.settings.batch_size, end)]
        is_last = first + len(tokens) == len(self.tokens)
        wanted = list(range(0 if scores else len(tokens) - is_last, len(tokens)))
        logits = self._scheduler.run(self._request, Segment("prompt", sequence, tokens, wanted))
        if is_last:
            self._logits.append(logits.pop())
        for position, row in enumerate(logits, first + 1):
            self._score(row, self.tokens[position])
        return len(tokens)

    def _follows_draft(self) -> bool:
        picked = self.tokens[self._request.sequence.length :]
        return not self._draft or self._draft.tokens[: len(picked)] == picked

    def _settle_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            picked = self.tokens[draft.sequence.length :]
            right = shared_length(np.array(draft.tokens), np.array(picked))
            self._scheduler.accept(self._request, draft, right)
            self._drafted += len(draft.tokens) - 1
            self._accepted += right - 1

    def _next_segment(self) -> Segment:
        self._settle_draft()
        sequence = self._request.sequence
        most = min(self._scheduler.batch_size, self._most_tokens - len(self.tokens)) - 1
        guesses = list(takewhile(lambda token: token not in self._ends, self._guesses(most)))
        if guesses and self._scheduler.make_room_for_draft(sequence, rows := 1 + len(guesses)):
            return Segment("draft", sequence, [self.tokens[-1], *guesses], list(range(rows)))
        return Segment("token", sequence, self.tokens[-1:], [0])

    def _guesses(self, most: int) -> list[int]:
        if not self._controller:
            return []
        return self._controller.propose(self.tokens, most, self._guide.forced_tokens())

    def _score(self, logits: Floats, token: int) -> None:
        """Notes the probability of a prompt's token, given the logits that came before it."""
        distribution = self._distribution(logits[: len(self._model.tokenizer.vocabulary)])
        top = self._options["logprobs"] or 0
        self.prompt_logprobs.append(log_probabilities(distribution, token, top))

    def _pick(self, logits: Floats) -> int:
        vocabulary, top = self._model.tokenizer.vocabulary, self._options["logprobs"]
        logits = logits[: len(vocabulary)]  # Some models have spare rows, past their last token.
        unbiased = None if top is None else self._distribution(logits.copy())
        logits[vocabulary.suppressed] = -np.inf
        token = self._sampler.pick(
            self._model.device.kernels, self._guide.mask(logits), self.tokens
        )
        if token not in self._ends:
            self._guide.advance(token)
        if unbiased and token in self._ends:
            self.ending_logprobs = log_probabilities(unbiased, token, top or 0)
        elif unbiased:
            self._logprobs.append(log_probabilities(unbiased, token, top or 0))
        return token

    def _distribution(self, logits: Floats) -> Distribution:
        return Distribution(self._model.device.kernels, logits)

    def _append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if self._read(token):
            return "stop"
        return "length" if len(self.tokens) == self._most_tokens else None

    def _read(self, token: int) -> bool:
        """Gives a token to the reply's parser, and says whether the reply is complete."""
        tokenizer = self._model.tokenizer
        # A mark of thinking or of a tool call reaches the parser even as a control token.
        if (spelling := tokenizer.vocabulary.pieces[token]) in self._marks:
            self._parts += self.reply.push(spelling)
        elif token in tokenizer.vocabulary.control:
            self._parts += self.reply.push_control(tokenizer.vocabulary.spelling(token))
        else:
            self._parts += self.reply.push(tokenizer.piece(token))
        return self.reply.stopped or self._guide.is_complete

    def _finish(self, reason: FinishReason) -> None:
        self._parts += self.reply.push(b"", last=True, is_cut_short=reason != "stop")
        self._release("stop" if self.reply.stopped else reason)

    def _release(self, reason: FinishReason) -> None:
        """Gives the sequence to the prompt cache, and the promised memory back."""
        if self.finish_reason:
            return
        self.finish_reason, request = reason, self._request
        try:
            self._settle_draft()
            request.sequence.hold_states(1)
            if (
                self._cache
                and self._cache.keeps_replies
                and self._seconds
                and request.sequence.length
            ):
                self._cache.keep(np.array(self.tokens, np.int32), [request.sequence])
        finally:
            self._scheduler.release(request)
            request.sequence, self._logits = Sequence(self._model.kv_layout), deque()
            self._controller = None
            request.hidden.clear()


def run_together(generations: Iterator[Generation], parallel: int) -> list[Result]:
    """Finishes each on a thread of its own, so that they share passes. A failure stops them all."""
    running: dict[Future[Result], Generation] = {}
    futures = []
    with ThreadPoolExecutor(parallel) as threads:
        try:
            while True:
                for generation in islice(generations, parallel - len(running)):
                    futures.append(threads.submit(generation.result))
                    running[futures[-1]] = generation
                if not running:
                    return [future.result() for future in futures]
                # On Windows, Ctrl-C ends no wait.
                for future in wait(running, 0.2, FIRST_COMPLETED).done:
                    del running[future]
                    future.result()
        finally:
            for generation in running.values():
                generation.abort()
