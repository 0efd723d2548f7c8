"""Checks a file's tensors against the shapes that a model needs, and packs its matrices."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.matrix import MAX_PER_CHANNEL_COLUMNS, Matrix
from jmodels_cli.engine.memory import map_for_weights
from jmodels_cli.engine.native import FORMATS, PANEL, STRIP, padded, round_up
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.metadata import MAX_SIZE
from jmodels_cli.files.tensor import Tensor
from jmodels_cli.options import POLICIES
from jmodels_cli.reporting import log, mebibytes, progress

# A piece is both mapped and packed for a moment, so this bounds what loading adds to the peak.
PIECE_BYTES = 8 << 20

Rows = range | NDArray[np.intp]  # ascending


@dataclass(frozen=True)
class _Source:
    tensor: Tensor
    rows: Rows  # of each expert's share of the tensor


class Weights:
    """An architecture asks for its tensors first. Nothing large is read until `packing`."""

    def __init__(self, file: GGUFFile, policy: str) -> None:
        if policy not in POLICIES:
            raise JModelsError(f"unknown policy {policy!r}; choose from {', '.join(POLICIES)}")
        self.policy = policy
        self._sources: dict[Matrix, _Source] = {}
        self._whole: dict[str, Matrix] = {}  # so that a tied embedding is held once
        self._tensors = file.tensors
        self._unused = set(file.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in self._sources)

    @property
    def padding(self) -> int:
        """The part of `size` that only fills strips up."""
        return sum(m.size - m.size // padded(m.rows) * m.rows for m in self._sources)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            hint = "" if self._tensors else "; it holds only a vocabulary"
            raise JModelsError(f"the model file lacks the tensor {name}{hint}")
        return self._tensors[name].shape

    def mapped(self, name: str, *shape: int) -> Tensor:
        """A tensor as it lies in the file."""
        if _squeezed(self.shape(name)) != _squeezed(shape):
            raise JModelsError(
                f"tensor {name} has the shape {self.shape(name)}, but the metadata implies {shape}"
            )
        if max(shape) > MAX_SIZE:
            raise JModelsError(f"tensor {name} has the shape {shape}; a side's limit is {MAX_SIZE}")
        self._unused.discard(name)
        return self._tensors[name]

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A copy of a small tensor."""
        tensor = self.mapped(name, *shape)
        values = tensor.dequantize().reshape(shape).copy()
        tensor.release(0, len(tensor.rows))
        if not np.isfinite(values).all():
            raise _not_finite(tensor)
        return values

    def matrix(self, name: str, *shape: int, part: Rows | None = None) -> Matrix:
        """The shape is rows and columns, after the number of experts if there are any."""
        tensor = self.mapped(name, *shape)
        if part is None and name in self._whole:
            return self._whole[name]
        *experts, rows, columns = shape
        kind, source = tensor.type.name, _Source(tensor, range(rows) if part is None else part)
        packs = kind in FORMATS and self.policy != "dequantize"
        matrix = Matrix(
            len(source.rows), columns, FORMATS[kind if packs else "F32"], math.prod(experts)
        )
        requantizes = self.policy == "per-channel" and kind == "Q8_0" and not experts
        if requantizes and columns <= MAX_PER_CHANNEL_COLUMNS:
            matrix.row_scales = np.zeros(padded(matrix.rows), np.float32)
        self._sources[matrix] = source
        if part is None:
            self._whole[name] = matrix
        return matrix

    def skip(self, *prefixes: str) -> None:
        """Marks tensors as ones that no logit depends on."""
        self._unused -= {name for name in self._unused if name.startswith(prefixes)}

    def check_all_used(self) -> None:
        """A tensor that we would ignore means a model that we would get wrong."""
        if self._unused:
            raise JModelsError(
                f"the model file holds the tensor {min(self._unused)!r}, "
                "which belongs to a feature that jmodels lacks"
            )

    @contextmanager
    def packing(self, threads: int) -> Iterator[None]:
        """Packs every matrix on other threads while the body runs, and waits for them after it."""
        self._notice_fallbacks()
        memory, offset = np.frombuffer(map_for_weights(self.size), np.uint8), 0
        for matrix in self._sources:
            matrix.panels = memory[offset : offset + matrix.size]
            offset += matrix.size
        executor = ThreadPoolExecutor(threads)
        try:
            with progress("loading", self.size, "B") as advance:
                pieces = [
                    executor.submit(job) for item in self._sources.items() for job in _jobs(*item)
                ]
                yield
                for piece in pieces:
                    advance(piece.result())
        finally:
            executor.shutdown(cancel_futures=True)

    def _notice_fallbacks(self) -> None:
        sizes: Counter[str] = Counter()
        for matrix, source in self._sources.items():
            if (kind := source.tensor.type.name) not in FORMATS:
                source.tensor.dequantize(slice(1))  # fails now if the gguf package cannot
                sizes[kind] += matrix.size
        if sizes and self.policy != "dequantize":
            log.warning(
                "%s tensors have no packed kernel and run as float32, which is slower and takes %s",
                ", ".join(sorted(sizes)),
                mebibytes(sizes.total()),
            )


def _not_finite(tensor: Tensor) -> JModelsError:
    """Clamps and soft caps could hide such a weight from the check on the logits."""
    return JModelsError(
        f"tensor {tensor.name} holds weights that are not finite; the model file is damaged"
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """GGUF does not tell a matrix of one row from a vector."""
    return [size for size in shape[:-1] if size != 1] + [shape[-1]]


def _jobs(matrix: Matrix, source: _Source) -> Iterator[Callable[[], int]]:
    step = round_up(PIECE_BYTES * PANEL // matrix.panel_bytes + 1, STRIP)
    for expert in range(matrix.stack):
        for first in range(0, matrix.rows, step):
            yield partial(_pack_piece, matrix, source, expert, first, step)


def _pack_piece(matrix: Matrix, source: _Source, expert: int, first: int, most: int) -> int:
    tensor, rows = source.tensor, source.rows[first : first + most]
    offset = expert * len(tensor.rows) // matrix.stack
    span = slice(offset + rows[0], offset + rows[-1] + 1)
    picked = span if isinstance(rows, range) else offset + rows
    as_stored = matrix.format == FORMATS.get(tensor.type.name)
    stored = tensor.rows[picked] if as_stored else tensor.dequantize(picked).view(np.uint8)
    if not matrix.pack(stored, first, expert):
        raise _not_finite(tensor)
    tensor.release(span.start, span.stop)
    return len(rows) * matrix.panel_bytes // PANEL
