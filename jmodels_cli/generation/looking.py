"""One prompt's pictures, as its prefill needs them: encoded a tile at a time, and only if the
prompt cache lacks their rows."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.chat.pictures import Layout, Tile
from jmodels_cli.chat.templates import Prompt
from jmodels_cli.engine.batch import Media
from jmodels_cli.engine.device import AbortedError
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Attend
from jmodels_cli.engine.staged import StagedProgram
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.pictures import Size
from jmodels_cli.generation.sight import Sight
from jmodels_cli.reporting import progress

if TYPE_CHECKING:
    from PIL.Image import Image

POLL_SECONDS = 0.1


class Looking:
    def __init__(
        self,
        sight: Sight,
        graph: Graph,
        prompt: Prompt,
        caches: bool,
        cancelled: Callable[[], bool],
    ) -> None:
        """`graph` is the language model's."""
        self._sight = sight
        self._prompt = prompt
        self._caches = caches
        self._cancelled = cancelled
        self._runs = [(p.layout, start, run) for p in prompt.pictures for start, run in p.runs]
        self._spans: tuple[range, ...] = ()
        encoder = sight.projector.encoder()
        self._reach = encoder.REACH
        looks_ahead = any(isinstance(op, Attend) and op.cache.sees_spans for op in graph.ops)
        if looks_ahead or self._reach != "by_layer":
            self._spans = tuple(range(start, start + run.count) for _, start, run in self._runs)
        self._positions = self._three_axes() if encoder.HAS_AXES else None
        # These are kept for the next tile, which is mostly of the same picture and size.
        self._last: tuple[bytes, Tile, Floats] | None = None
        self._resized: dict[tuple[bytes, tuple[Size, ...]], Image] = {}
        self._programs: tuple[StagedProgram, StagedProgram] | None = None
        self.seconds = 0.0

    @property
    def shift(self) -> int:
        """A position less its slot, for the text after the prompt."""
        if self._positions is None:
            return 0
        return int(self._positions[-1, 0]) + 1 - len(self._positions)

    def end_of_pass(self, start: int, end: int) -> int:
        return Media(spans=self._spans).end_of_pass(start, end)

    def media(self, start: int, end: int) -> Media:
        """Encodes whatever those slots need."""
        vectors = []
        for layout, first, run in self._runs:
            if first < end and start < first + run.count:
                rows = self._vectors(layout, run.tile)
                vectors.append((first, rows[run.first : run.first + run.count]))
        return Media(tuple(vectors), self._positions, self._spans, self._reach)

    def rest(self) -> None:
        """Gives the encoder's buffers back."""
        self._programs = None
        self._sight.device.memory.take_back(self)

    def _three_axes(self) -> NDArray[np.int32]:
        """A picture stands at one time, and the text goes on past its longer side."""
        positions = np.empty((len(self._prompt.tokens), 3), np.int32)
        slot = position = 0
        for _, start, run in self._runs:
            positions[slot:start] = np.arange(position, position + start - slot)[:, None]
            position += start - slot
            slot = start + run.count
            rows, columns = np.divmod(np.arange(run.count), run.tile.columns)
            positions[start:slot] = position + np.stack([0 * rows, rows, columns], axis=1)
            position += max(run.tile.rows, run.tile.columns)
        positions[slot:] = np.arange(position, position + len(positions) - slot)[:, None]
        return positions

    def _vectors(self, layout: Layout, tile: Tile) -> Floats:
        if self._last and self._last[:2] == (layout.key, tile):
            return self._last[2]
        vectors = self._sight.cache.find(layout, tile) if self._caches else None
        if vectors is None:
            start = time.perf_counter()
            with np.errstate(all="ignore"):
                vectors = self._encode(layout, tile)
            if not np.isfinite(vectors).all():
                raise JModelsError("the projector's vectors are not finite; it may be damaged")
            self.seconds += time.perf_counter() - start
            if self._caches:
                self._sight.cache.keep(layout, tile, vectors)
        self._last = layout.key, tile, vectors
        return vectors

    def _encode(self, layout: Layout, tile: Tile) -> Floats:
        encoder, _ = self._sight.load()
        patches = tile.tokens * encoder.merge**2
        tower, merger = self._prepare(tile)
        left = tile.left * encoder.unit
        top = tile.top * encoder.unit
        box = left, top, left + tile.columns * encoder.unit, top + tile.rows * encoder.unit
        pixels = self._resize(layout, tile.sizes, encoder.RESAMPLING).crop(box)
        inputs, media, order = encoder.inputs(np.asarray(pixels), tile)
        with progress("encoding a picture", patches, "patch") as advance:
            results = tower.run(inputs, media, self._cancelled, lambda x: advance(x * patches))
        groups = {
            name: encoder.joined(rows.reshape(tile.tokens, -1, rows.shape[1]))
            for name, rows in results.items()
        }
        parts = list(merger.run(groups, Media(), self._cancelled).values())
        if [part.shape[1] for part in parts] != encoder.vector_widths:
            raise JModelsError("the projector's mergers give vectors of different widths")
        vectors: Floats = np.hstack(parts)[np.argsort(order)]
        return vectors

    def _resize(self, layout: Layout, sizes: tuple[Size, ...], resampling: str) -> "Image":
        from PIL.Image import Resampling

        if not sizes:
            return layout.picture.pixels()
        if (layout.key, sizes) not in self._resized:
            larger = self._resize(layout, sizes[:-1], resampling)
            self._resized = {(layout.key, sizes): larger.resize(sizes[-1], Resampling[resampling])}
        return self._resized[layout.key, sizes]

    def _prepare(self, tile: Tile) -> tuple[StagedProgram, StagedProgram]:
        """Returns the tower and the merger, with buffers for a tile of this size."""
        encoder, store = self._sight.load()
        if not self._programs or self._programs[1].rows != tile.tokens:
            self.rest()
            device = self._sight.device
            stages = (encoder.tower, tile.tokens * encoder.merge**2), (encoder.merger, tile.tokens)
            size = sum(StagedProgram.bytes_needed(graph, rows) for graph, rows in stages)
            what = f"a picture of {tile.tokens} tokens"
            while not device.memory.lend(self, size, what):
                if self._cancelled():
                    raise AbortedError
                time.sleep(POLL_SECONDS)
            tower, merger = (
                StagedProgram(device, g, store, n, encoder.windowed) for g, n in stages
            )
            self._programs = tower, merger
        return self._programs
