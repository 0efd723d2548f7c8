"""A program's output head, used apart from its layers: through a 2-bit copy that finds the likely
tokens cheaply, or for the real logits of several rows at once. native/ops/sketch.h has the kernels.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine import ops
from jmodels_cli.engine.batch import Calls, Segment
from jmodels_cli.engine.device import Device
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.memory import Footprint
from jmodels_cli.engine.native import PANEL, STRIP, Floats, allocate, lib, padded
from jmodels_cli.engine.program import Program, buffer_sizes, lower
from jmodels_cli.engine.weights import Matrix, Store
from jmodels_cli.errors import OutOfMemoryError
from jmodels_cli.system import forks

LEAST_HEAD_BYTES = 4 << 20  # A smaller head takes less time than the calls that would avoid it.
MOST_SHARE_OF_HEAD = 0.6  # The copy of a head of under four bits saves too little.
MOST_ROWS = 16  # The head confirms this many at once.
SAMPLE_ROWS = 256  # These give each column's mean and deviation.

Mask = NDArray[np.bool_]


class Shortlist(NamedTuple):
    """The real logits of some tokens, whose ids ascend."""

    logits: Floats
    tokens: NDArray[np.intp]


@dataclass(frozen=True)
class _Head:
    device: Device
    isa: str
    op: ops.Matmul
    store: Store  # It holds the head's matrix alone.
    int8_activations: bool

    @property
    def matrix(self) -> Matrix:
        return self.op.parts[0].matrix

    @property
    def panels(self) -> int:
        return padded(self.matrix.rows) // PANEL

    @property
    def sketch_bytes(self) -> int:
        return self.panels * int(lib.jm_sketch_panel_bytes(self.matrix.columns))

    def program(self) -> Program:
        """Returns the head as a program of its own, which gives the same bits."""
        graph = Graph(self.int8_activations)
        x = graph.input("x", self.matrix.columns)
        graph.logits(x, ops.Projection(self.matrix), self.op.softcap, self.op.scale)
        return Program(self.device, graph, self.store, MOST_ROWS)

    def sample(self) -> Floats:
        """Returns the weights of evenly spaced rows."""
        graph = Graph(self.int8_activations)
        graph.output("weights", graph.embed(self.matrix))
        program = Program(self.device, graph, self.store, SAMPLE_ROWS)
        tokens = np.linspace(0, self.matrix.rows - 1, SAMPLE_ROWS, dtype=int).tolist()
        return program.run([_segment(graph, tokens)])["weights"]


class Sketch:
    """All of a model's requests share it. It costs nothing until it is made, and to the memory
    account it is then a cache's one entry."""

    def __init__(self, head: _Head, size: int, suppressed: list[int]) -> None:
        self._head = head
        self._size = size
        self._suppressed = suppressed
        self.matrix = head.matrix
        self.panels = head.panels
        self.share_of_head = head.sketch_bytes / head.matrix.size
        self._copy: _Copy | None = None
        self.after_fork()
        forks.register(self)
        head.device.memory.add_cache(self)

    @staticmethod
    def of(program: Program, size: int, suppressed: Iterable[int] = ()) -> "Sketch | None":
        """Returns None for a head that a sketch cannot stand for, or could not beat. No shortlist
        will have a token from `size` on, or one of the `suppressed`."""
        graph = program.graph
        if not graph.head:
            return None
        [part] = graph.head.parts
        is_plain = part.bias is None and part.scales is None and part.addend is None
        if not is_plain or part.matrix.columns % STRIP or part.matrix.size < LEAST_HEAD_BYTES:
            return None
        store = {part.matrix: program.store[part.matrix]}
        head = _Head(program.device, program.decode_isa, graph.head, store, graph.int8_activations)
        if head.sketch_bytes > MOST_SHARE_OF_HEAD * part.matrix.size:
            return None
        return Sketch(head, size, list(suppressed))

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def footprint(self) -> Footprint:
        copy = self._copy
        return Footprint.of([copy.memory] if copy else [])

    def evict(self) -> bool:
        copy = self._copy
        self._copy = None
        return copy is not None

    def make(self) -> bool:
        """Makes the copy unless it is there, and says whether it is. It needs as much memory again
        to be spare, so that the next request does not evict it."""
        head = self._head
        if not self._copy and head.device.memory.has_spare(2 * head.sketch_bytes):
            with self._lock, suppress(OutOfMemoryError):
                self._copy = self._copy or _Copy(head, self._size, self._suppressed)
        return self._copy is not None

    def shortlist(
        self, x: Floats, panels: int, allowed: Mask | None = None, favoured: Iterable[int] = ()
    ) -> Shortlist | None:
        """Takes one input of the head. Returns the allowed tokens of the panels that the copy likes
        best or that hold a `favoured` token, or None if there is nothing to pick from."""
        copy = self._copy  # Another thread may evict it while C reads it.
        if not copy:
            return None
        with self._lock:
            found = copy.shortlist(x, panels, allowed, favoured)
        return found if len(found.logits) and np.isfinite(found.logits).all() else None

    def logits(self, inputs: list[Floats]) -> Floats:
        """Returns what passes with the head would have given, in place of each of its inputs."""
        with self._lock:
            segment = _segment(self._program.graph, [0] * len(inputs))
            return self._program.run([segment], inputs={"x": np.array(inputs)})["logits"]

    @cached_property
    def _program(self) -> Program:
        return self._head.program()


class _Copy:
    """The 2-bit copy, and the two native calls that use it. One thread at a time may."""

    def __init__(self, head: _Head, size: int, suppressed: list[int]) -> None:
        self._head = head
        self.memory = allocate(head.sketch_bytes)
        self._scores = np.zeros(head.panels, np.float32)
        self._chosen = np.zeros(head.panels, np.int32)
        self._logits = np.zeros(head.panels * PANEL, np.float32)
        usable = np.ones(min(size, head.matrix.rows), bool)
        usable[[token for token in suppressed if token < len(usable)]] = False
        self._usable = self._bits(usable)
        self._unusable_panels = np.flatnonzero(self._usable == 0)
        self._lower()
        self._fill()

    def shortlist(
        self, x: Floats, panels: int, allowed: Mask | None, favoured: Iterable[int]
    ) -> Shortlist:
        device = self._head.device
        isa = self._head.isa
        self._x[:] = x
        device.run(isa, self._scoring, self._call)

        bits = self._usable if allowed is None else self._usable & self._bits(allowed)
        for token in favoured:
            if token // PANEL < len(self._scores):  # A drafter may lack the token.
                self._scores[token // PANEL] = np.inf
        self._scores[self._unusable_panels if allowed is None else bits == 0] = -np.inf
        count = min(panels + panels % 2, len(self._scores))
        chosen = np.sort(np.argpartition(self._scores, -count)[-count:])
        self._chosen[:count] = chosen
        self._listing[len(self._listing) - 1].shortlist.count = count
        device.run(isa, self._listing, self._call)

        kept = np.unpackbits(bits[chosen].view(np.uint8), bitorder="little").view(bool)
        tokens = (chosen[:, None] * PANEL + np.arange(PANEL)).ravel()
        return Shortlist(self._logits[: len(kept)][kept], tokens[kept])

    def _bits(self, mask: Mask) -> NDArray[np.uint16]:
        """Returns an element for each panel, with a bit for each of its tokens."""
        bits = np.zeros(2 * self._head.panels, np.uint8)
        packed = np.packbits(mask, bitorder="little")[: len(bits)]
        bits[: len(packed)] = packed
        return bits.view(np.uint16)

    def _lower(self) -> None:
        head = self._head
        matrix = head.matrix
        graph = Graph(head.int8_activations)
        x = graph.input("x", matrix.columns)
        deviations = graph.input("deviations", matrix.columns)
        scaled = graph.read(graph.multiply(x, factor=deviations), "row_blocks")
        graph.add(ops.Score(scaled, self.memory, head.panels // 2, self._scores))
        scoring = len(graph.ops)
        graph.feed(x, ops.Projection(matrix))
        arrays = self._chosen, 0, self._logits
        graph.add(ops.Shortlist(x, matrix, head.op.scale, head.op.softcap, *arrays))

        self._buffers = {
            (value, form): allocate(size)
            for value in (x, deviations, scaled)
            for form, size in buffer_sizes(value, 1).items()
        }
        self._x = self._buffers[x, "floats"].view(np.float32)
        self._deviations = self._buffers[deviations, "floats"].view(np.float32)
        self._scoring = lower(graph.ops[:scoring], self._buffers, head.store)
        self._listing = lower(graph.ops[scoring:], self._buffers, head.store)
        threads = head.device.settings.decode_threads
        self._calls = Calls(graph.cache, 1, head.device.most_threads, 2 * matrix.panel_bytes)
        self._call = self._calls.make([_segment(graph, [0])], threads)

    def _fill(self) -> None:
        """Centring the columns moves all logits alike, and leaves the two bits to what tells rows
        apart. Dividing them by their deviations is undone on the input."""
        head = self._head
        sample = head.sample().astype(np.float64)
        deviations = sample.std(axis=0)
        deviations = deviations.clip(max(deviations.mean() / 100, 1e-30))
        self._deviations[:] = deviations
        centres = sample.mean(axis=0).astype(np.float32)
        factors = (1 / deviations).astype(np.float32)
        making = ops.MakeSketch(head.matrix, centres, factors, self.memory)
        head.device.run(head.isa, lower([making], {}, head.store), self._call)


def _segment(graph: Graph, tokens: list[int]) -> Segment:
    """Wants every row, of a graph that has no cache."""
    sequence = Sequence(graph.cache)
    sequence.reserve(len(tokens))
    return Segment("prompt", sequence, tokens, list(range(len(tokens))))
