"""Checks a file's tensors against the shapes that a model needs, and packs its matrices."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.choices import POLICIES
from jmodels_cli.engine.matrix import MAX_PER_CHANNEL_COLUMNS, Matrix
from jmodels_cli.engine.memory import map_for_weights
from jmodels_cli.engine.native import (
    FORMATS,
    PANEL,
    STRIP,
    padded,
    round_up,
)
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile, Tensor
from jmodels_cli.reporting import log, mebibytes, progress

# A piece is both mapped and packed for a moment, so this bounds what loading adds to the peak.
PIECE_BYTES = 8 << 20


class Weights:
    """An architecture asks for its tensors first. Nothing large is read until `packing`."""

    def __init__(self, file: GGUFFile, policy: str) -> None:
        if policy not in POLICIES:
            raise JModelsError(f"unknown policy {policy!r}; choose from {', '.join(POLICIES)}")
        self.policy = policy
        self.matrices: dict[str, Matrix] = {}
        self._tensors = file.tensors
        self._unused = set(file.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in self.matrices.values())

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            hint = "" if self._tensors else "; it holds only a vocabulary"
            raise JModelsError(f"the model file lacks the tensor {name}{hint}")
        return self._tensors[name].shape

    def mapped(self, name: str, *shape: int) -> Tensor:
        """A tensor as it lies in the file."""
        if self.shape(name) != shape:
            raise JModelsError(
                f"tensor {name} has the shape {self.shape(name)}, but the metadata implies {shape}"
            )
        self._unused.discard(name)
        return self._tensors[name]

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        tensor = self.mapped(name, size)
        values = np.zeros(padded(size), np.float32)
        values[:size] = tensor.dequantize()[0]
        tensor.release(0, 1)
        return values

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        kind = self.mapped(name, rows, columns).type.name
        packs = kind in FORMATS and self.policy != "dequantize"
        matrix = Matrix(rows, columns, FORMATS[kind if packs else "F32"])
        if self.policy == "per-channel" and kind == "Q8_0" and columns <= MAX_PER_CHANNEL_COLUMNS:
            matrix.row_scales = np.zeros(padded(rows), np.float32)
        return self.matrices.setdefault(name, matrix)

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
        for matrix in self.matrices.values():
            matrix.panels = memory[offset : offset + matrix.size]
            offset += matrix.size
        executor = ThreadPoolExecutor(threads)
        try:
            with progress("loading", self.size, "B") as advance:
                pieces = [
                    executor.submit(job) for name in self.matrices for job in self._jobs(name)
                ]
                yield
                for piece in pieces:
                    advance(piece.result())
        finally:
            executor.shutdown(cancel_futures=True)

    def _jobs(self, name: str) -> Iterator[Callable[[], int]]:
        matrix, tensor = self.matrices[name], self._tensors[name]
        step = round_up(PIECE_BYTES * PANEL // matrix.panel_bytes + 1, STRIP)
        for first in range(0, matrix.rows, step):
            yield partial(_pack_piece, matrix, tensor, first, min(first + step, matrix.rows))

    def _notice_fallbacks(self) -> None:
        sizes: Counter[str] = Counter()
        for name, matrix in self.matrices.items():
            if (kind := self._tensors[name].type.name) not in FORMATS:
                self._tensors[name].dequantize(slice(1))  # fails now if the gguf package cannot
                sizes[kind] += matrix.size
        if sizes and self.policy != "dequantize":
            log.warning(
                "%s tensors have no packed kernel and run as float32, which is slower and takes %s",
                ", ".join(sorted(sizes)),
                mebibytes(sizes.total()),
            )


def _pack_piece(matrix: Matrix, tensor: Tensor, first: int, end: int) -> int:
    if matrix.format == FORMATS.get(tensor.type.name):
        matrix.pack(tensor.rows[first:end], first)
    else:
        matrix.pack(tensor.dequantize(slice(first, end)).view(np.uint8), first)
    tensor.release(first, end)
    return (end - first) * matrix.panel_bytes // PANEL
