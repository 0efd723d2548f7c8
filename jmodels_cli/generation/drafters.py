"""Drafters guess the next tokens, so that one pass can check several.

None can change an answer, so they may cut corners, and their arithmetic need not be the same on
every machine. speculation.py decides which to ask, and how many guesses to use.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice, zip_longest
from statistics import median_low
from typing import NamedTuple

import numpy as np

from jmodels_cli.architectures import build_draft_head, build_network
from jmodels_cli.architectures.layers.network import HIDDEN, JOINED, Join, Network, require_task
from jmodels_cli.chat.pictures import PICTURE_ROW
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.device import DECODE_ROWS, Device
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.program import HEAD_INPUT, Program
from jmodels_cli.engine.sketch import Shortlist, Sketch
from jmodels_cli.engine.softmax import softmax_weights
from jmodels_cli.engine.weights import Matrix
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.prompt_cache import shared_length
from jmodels_cli.generation.sampling import Sampler
from jmodels_cli.generation.scheduler import Request
from jmodels_cli.store.loading import filling, loading
from jmodels_cli.system import forks

KEY_TOKENS = 3
CANDIDATES = 8  # Only the latest places with that key are tried.
LONGEST_MATCH = 32

MOST_MODEL_GUESSES = 15
# A model starts from this many of the latest tokens, and starts again when it holds four times as
# many. That bounds its memory, its attention, and its cost after a hit in the prompt cache.
SMALL_MODEL_WINDOW = 256
HEAD_WINDOW = 1024
# The sizes of one family may differ in their padding, and in the names of a few reserved tokens.
MOST_DIFFERENT_TOKENS = 0.01

Guess = tuple[int, float]  # This is a token, and the drafter's confidence in it.


class Draft(NamedTuple):
    guesses: list[int]
    # The sketch has already taken its guesses through the layers. It gives the logits that follow
    # the last certain token, and each guess.
    logits: list[Floats] | None = None


def shortlist_panels(sketch: Sketch, sampler: Sampler) -> int:
    """A draw depends on every token that it could give, so it needs more than the best one."""
    return 128 if sampler.is_greedy else max(256, sketch.panels // 20)


class PromptLookup:
    """Finds the last few tokens earlier in the context, and guesses what followed them there. It
    serves one generation, whose tokens only grow from call to call."""

    def __init__(self) -> None:
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = KEY_TOKENS

    def guesses(self, tokens: list[int], unconfirmed: int = 0) -> Iterator[Guess]:
        """The longer a match has held, the likelier it is to go on. The last `unconfirmed` tokens
        may still be taken back."""
        certain = len(tokens) - unconfirmed
        for end in range(self._indexed, certain):
            self._ends[tuple(tokens[end - KEY_TOKENS : end])].append(end)
        self._indexed = max(self._indexed, certain)
        if ends := self._ends.get(tuple(tokens[-KEY_TOKENS:])):
            match, end = max((_match_length(tokens, end), end) for end in ends[-CANDIDATES:])
            for index in count():
                # A match that overlaps the end is a text that repeats.
                token = tokens[end + index % (len(tokens) - end)]
                length = match + index
                if token == PICTURE_ROW:
                    return
                yield token, (length - 1) / (length + 2)


def _match_length(tokens: list[int], end: int) -> int:
    length = KEY_TOKENS
    while length < min(end, LONGEST_MATCH) and tokens[end - length - 1] == tokens[-length - 1]:
        length += 1
    return length


@dataclass(eq=False)
class DraftModel:
    """A small model, or a draft head, on its target's device. All requests share it."""

    _program: Program | None
    vocabulary_size: int  # It is the target's.
    window: int
    context: int  # A sequence of its own never holds more tokens.
    join: Join | None = None  # A head has one, since it reads the target's hidden states.
    shares_cache: bool = False  # It attends to the target's keys and values, and stores none.
    sketch: Sketch | None = None  # It takes the place of the head, with nothing to confirm.
    _steps: deque[float] = field(default_factory=lambda: deque(maxlen=5))

    @staticmethod
    def of_model(file: GGUFFile, device: Device, size: int) -> "DraftModel":
        network = build_network(file)
        require_task(network.tasks, "generate")
        context = min(4 * SMALL_MODEL_WINDOW, network.ctx_size, network.graph.position_limit)
        if context < 2 * MOST_MODEL_GUESSES:
            raise JModelsError(f"its context of {context} tokens is too short to draft in")
        with loading(file, network.weights, device) as store:
            program = Program(device, network.graph, store)
        return DraftModel(program, size, context // 4, context, sketch=Sketch.of(program, size))

    @staticmethod
    def of_head(
        file: GGUFFile, target: Network, program: Program, size: int, sketch: Sketch | None
    ) -> "DraftModel":
        """`program` and `sketch` are the target's."""
        network, join = build_draft_head(file, target)
        shares_cache = network.graph.cache is target.graph.cache
        window = 1 if shares_cache else HEAD_WINDOW
        with filling(network.weights, program.device) as store:
            own = Program(program.device, network.graph, {**program.store, **store})
        if not (sketch and own.graph.head and sketch.matrix in own.graph.head.find(Matrix)):
            sketch = Sketch.of(own, size)
        return DraftModel(own, size, window, 4 * window, join, shares_cache, sketch)

    def __post_init__(self) -> None:
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def close(self) -> None:
        """Lets the weights go, even if some stream still refers to it."""
        with self._lock:
            self._program = self.join = self.sketch = None

    @property
    def program(self) -> Program:
        if self._program is None:
            raise JModelsError("the model is closed")
        return self._program

    @property
    def step_seconds(self) -> float:
        """Until a few steps have been timed, they count as free, so that they are tried."""
        steps = list(self._steps)
        return median_low(steps) if len(steps) >= 3 else 0

    def run(
        self, sequence: Sequence, tokens: list[int], hidden: list[Floats], sampler: Sampler
    ) -> "Step":
        """Returns what follows the last token. Each token was picked from a row of `hidden`."""
        limit = self.program.graph.token_limit
        size = self.program.device.settings.batch_size
        with self._lock, np.errstate(all="ignore"):
            sketch = self.sketch if self.sketch and self.sketch.make() else None
            start = time.perf_counter()
            for at in range(0, len(tokens), size):
                part = [token if 0 <= token < limit else 0 for token in tokens[at : at + size]]
                inputs = {}
                if self.join:
                    inputs[JOINED] = self.join(part, np.array(hidden[at : at + size]))
                wanted = [len(part) - 1] if at + size >= len(tokens) else []
                segment = Segment("prompt", sequence, part, wanted, needs_logits=not sketch)
                outputs = self.program.run([segment], inputs=inputs)
                if not self.shares_cache:
                    sequence.commit(len(part))
            step = Step(self._shortlist(outputs, sketch, sampler), list(outputs.get(HIDDEN, ())))
            if len(tokens) <= DECODE_ROWS:
                self._steps.append(time.perf_counter() - start)
        return step

    def _shortlist(
        self, outputs: dict[str, Floats], sketch: Sketch | None, sampler: Sampler
    ) -> Shortlist:
        if not sketch:
            [logits] = outputs["logits"]
        else:
            [x] = outputs[HEAD_INPUT]
            panels = shortlist_panels(sketch, sampler)
            if shortlist := sketch.shortlist(x, panels, favoured=sampler.favoured):
                return shortlist
            [logits] = sketch.logits([x])  # The sketch has just been evicted.
        logits = logits[: self.vocabulary_size]
        return Shortlist(logits, np.arange(len(logits)))


class Step(NamedTuple):
    shortlist: Shortlist
    hidden: list[Floats]  # A head's next step starts from this.


def check_same_vocabulary(draft: GGUFFile, target: GGUFFile) -> None:
    ours, theirs = (file.metadata.strings("tokenizer.ggml.tokens") for file in (draft, target))
    different = sum(a != b for a, b in zip_longest(ours, theirs))
    if different > MOST_DIFFERENT_TOKENS * len(theirs):
        raise JModelsError(
            f"the draft model's vocabulary differs from the model's in {different} of "
            f"{max(len(ours), len(theirs))} tokens; choose a smaller model of the same family"
        )


class ModelDrafter:
    """One generation's use of a DraftModel. Its sequence holds only tokens that are certain, and
    guesses go on a branch of it."""

    def __init__(self, model: DraftModel, request: Request, sampler: Sampler) -> None:
        self.model = model
        self._request = request
        self._sampler = sampler
        self._layout = model.program.graph.cache
        self._sequence: Sequence | None = None
        self._seen = 0  # The sequence goes up to this many of the generation's tokens.
        self._written: list[int] = []  # A branch has left these tokens' keys and values after it.
        if model.join:  # The first token that a request computes has no hidden state before it.
            blank = np.zeros(model.program.graph.outputs[HIDDEN].width, np.float32)
            request.hidden = deque([blank], model.window + 2 * LONGEST_MATCH)

    def guesses(self, tokens: list[int]) -> Iterator[Guess]:
        """Each guess costs a step. There are none while memory is short."""
        if self.model.shares_cache:
            branch = self._request.sequence.branch(back=1)
            step = self.model.run(branch, tokens[-1:], [self._request.hidden[-1]], self._sampler)
        elif sequence := self._settled_sequence(tokens):
            step = self._catch_up(sequence, tokens)
            branch = sequence.branch()
        else:
            return
        history = tokens.copy()
        for _ in range(MOST_MODEL_GUESSES):
            token, confidence = self._pick(step.shortlist, history)
            yield token, confidence
            history.append(token)
            step = self.model.run(branch, [token], step.hidden, self._sampler)
            self._written.append(token)

    def forget(self) -> None:
        """Drops the sequence, which a step that failed may have left behind the tokens."""
        self._sequence = None

    def _settled_sequence(self, tokens: list[int]) -> Sequence | None:
        """Keeps the guesses that were right, or starts afresh where that is cheaper."""
        model = self.model
        sequence = self._sequence
        written = self._written
        self._written = []
        # A head's guesses came from its own hidden states, and a recurrent state is the branch's.
        if sequence and not (model.join or self._layout.state_bytes):
            right = shared_length(np.array(written), np.array(tokens[self._seen : -1]))
            sequence.commit(right)
            self._seen += right
        reach = min(model.window, len(self._request.hidden) if model.join else len(tokens))
        unseen = len(tokens) - self._seen
        room = model.context - MOST_MODEL_GUESSES
        if not sequence or unseen > reach or sequence.length + unseen > room:
            self._sequence = sequence = None
            if model.program.device.memory.has_spare(self._layout.size(model.context)):
                self._sequence = Sequence(self._layout)
                self._seen = len(tokens) - reach
        return self._sequence

    def _catch_up(self, sequence: Sequence, tokens: list[int]) -> Step:
        unseen = tokens[self._seen :]
        if not (sequence.length or self.model.join):
            unseen[0] = tokens[0]  # Many models are lost without their first token.
        hidden = list(islice(reversed(self._request.hidden), len(unseen)))[::-1]
        sequence.reserve(len(unseen) + MOST_MODEL_GUESSES)
        self._seen = len(tokens)
        return self.model.run(sequence, unseen, hidden, self._sampler)

    def _pick(self, shortlist: Shortlist, history: list[int]) -> Guess:
        """The target's sampler draws the same random number here as it will there."""
        kernels = self.model.program.device.kernels
        logits, tokens = shortlist
        token = self._sampler.pick(kernels, logits, history, tokens)
        weights = softmax_weights(kernels, logits, float(np.float32(self._sampler.temp)) or 1)
        return token, float(weights[tokens.searchsorted(token)] / weights.sum())
