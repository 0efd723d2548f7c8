"""From a file's tensors to packed matrices.

`Weights` is the layout: which matrices there are, and at which offset each lies. A store is memory
in that layout. It holds no pointers and is the same for every instruction set, so it does not
matter whether it was just filled or is mapped from a file.
"""

import math
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.native import (
    FORMATS,
    PANEL,
    STRIP,
    Bytes,
    Floats,
    Format,
    lib,
    padded,
    pointer,
    round_up,
)
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import Tensor
from jmodels_cli.files.metadata import MAX_SIZE
from jmodels_cli.options import POLICIES
from jmodels_cli.reporting import progress

# Raise it with any change to a logit's bits, or to the layout of a KV page or a recurrent state.
NUMERICS_VERSION = 1
# A piece is both mapped and packed for a moment, so this bounds what loading adds to the peak.
PIECE_BYTES = 8 << 20
# A per-channel row sums in int32.
MAX_PER_CHANNEL_COLUMNS = (1 << 31) // (127 * 127)
CACHE_LINE = 64
# Version 0.1.0 ran these as float32, so what it stored for a file that has them no longer holds.
ONCE_DEQUANTIZED = re.compile("IQ[123]_.*|TQ.*|NVFP4")

Rows = range | NDArray[np.intp]  # They ascend.
Store = Mapping["Matrix", Bytes]


@dataclass(frozen=True)
class Numerics:
    """All that a model's logits depend on, beside its file and NUMERICS_VERSION."""

    policy: str = "packed"
    rope_factors: str | None = None  # LongRoPE picks this tensor by the context size.
    has_low_bits: bool = False  # The file has a type that is ONCE_DEQUANTIZED.
    adapter: str | None = None  # This is a hash of a LoRA adapter and its scale.

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise JModelsError(f"unknown policy {self.policy!r}; choose from {', '.join(POLICIES)}")

    @property
    def key(self) -> list[str]:
        """What stored results are tied to."""
        low_bits = "low-bits" if self.has_low_bits and self.int8_activations else None
        return [self.policy, *filter(None, [self.rope_factors, low_bits, self.adapter])]

    @property
    def int8_activations(self) -> bool:
        return self.policy in ("packed", "per-channel")

    @property
    def dequantizes(self) -> bool:
        return self.policy == "dequantize"

    def packs(self, kind: str) -> bool:
        """Says whether a tensor type keeps its format in memory, or else becomes float32."""
        return kind in FORMATS and not self.dequantizes

    def requantizes(self, kind: str, columns: int) -> bool:
        fits = kind == "Q8_0" and columns <= MAX_PER_CHANNEL_COLUMNS
        return fits and self.policy == "per-channel"


@dataclass(frozen=True, eq=False)
class Matrix:
    """The shape and format of a matrix in panels. Its bytes are in a store."""

    rows: int
    columns: int
    format: Format
    stack: int = 1  # A mixture has one matrix for each expert, one after another.
    per_channel: bool = False  # Each weight is a byte, and the rows' scales follow the panels.

    @property
    def panel_bytes(self) -> int:
        if self.per_channel:
            return self.columns * PANEL
        return self.columns // self.format.columns * self.format.packed_bytes

    @property
    def size(self) -> int:
        rows = self.stack * padded(self.rows)
        return rows // PANEL * self.panel_bytes + 4 * rows * self.per_channel

    def split(self, memory: Bytes) -> tuple[Bytes, Floats | None]:
        """Returns the panels, and the rows' scales if it has any."""
        assert len(memory) == self.size
        if not self.per_channel:
            return memory, None
        return memory, memory[-4 * self.stack * padded(self.rows) :].view(np.float32)

    def pack(self, memory: Bytes, stored: Bytes, first_row: int = 0, expert: int = 0) -> bool:
        """Packs some rows, given as GGUF stores them. Returns False if a weight is not finite."""
        row_bytes = self.columns // self.format.columns * self.format.stored_bytes
        assert stored.shape[1] == row_bytes and first_row + len(stored) <= self.rows
        assert first_row % PANEL == 0 and 0 <= expert < self.stack
        first_row += expert * padded(self.rows)
        panels, scales = self.split(memory)
        target = pointer(panels[first_row // PANEL * self.panel_bytes :], "uint8_t")
        rows = pointer(stored, "uint8_t"), len(stored), self.columns
        if scales is None:
            return bool(
                lib.jm_pack(self.format.index, pointer(self.format.grid, "uint64_t"), *rows, target)
            )
        scales = scales[first_row : first_row + len(stored)]
        lib.jm_pack_per_channel(*rows, target, pointer(scales, "float"))
        return bool(np.isfinite(scales).all())


@dataclass(frozen=True)
class _Placement:
    offset: int  # It counts bytes from the start of the store.
    tensor: Tensor
    rows: Rows  # The matrix takes these rows of each expert's share of the tensor.


class Weights:
    """An architecture asks for its tensors first. Nothing large is read until `filling`."""

    def __init__(self, tensors: Mapping[str, Tensor], numerics: Numerics) -> None:
        self.size = 0  # A store takes this many bytes.
        self._numerics = numerics
        self._placements: dict[Matrix, _Placement] = {}
        self._whole: dict[str, Matrix] = {}  # A tied embedding is held once.
        self._tensors = tensors
        self._unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def padding(self) -> int:
        """The part of `size` that only fills strips up."""
        return sum(m.size - m.size // padded(m.rows) * m.rows for m in self._placements)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            hint = "" if self._tensors else "; it holds only a vocabulary"
            raise JModelsError(f"the model file lacks the tensor {name}{hint}")
        return self._tensors[name].shape

    def mapped(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor as it lies in the file."""
        if _squeezed(self.shape(name)) != _squeezed(shape):
            raise JModelsError(
                f"tensor {name} has the shape {self.shape(name)}, but the metadata implies {shape}"
            )
        if max(shape) > MAX_SIZE:
            raise JModelsError(f"tensor {name} has the shape {shape}; a side's limit is {MAX_SIZE}")
        if self._tensors[name].type.name not in FORMATS:
            raise self._tensors[name].unknown_type()
        self._unused.discard(name)
        return self._tensors[name]

    def floats(self, name: str, *shape: int) -> Floats:
        """Returns a copy of a small tensor."""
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
        kind, picked = tensor.type.name, range(rows) if part is None else part
        matrix = Matrix(
            len(picked),
            columns,
            FORMATS[kind if self._numerics.packs(kind) else "F32"],
            math.prod(experts),
            not experts and self._numerics.requantizes(kind, columns),
        )
        self._placements[matrix] = _Placement(self.size, tensor, picked)
        self.size += round_up(matrix.size, CACHE_LINE)
        if part is None:
            self._whole[name] = matrix
        return matrix

    def skip(self, *prefixes: str) -> None:
        """Marks tensors as ones that no logit depends on."""
        self._unused -= {name for name in self._unused if name.startswith(prefixes)}

    def check_all_used(self) -> None:
        """A tensor that we would ignore means a model that we would get wrong."""
        if stray := sorted(name for name in self._unused if name.endswith(".lora_a")):
            raise JModelsError(
                f"the adapter changes {stray[0].removesuffix('.lora_a')!r}, which is not a matrix "
                "of this model"
            )
        if self._unused:
            raise JModelsError(
                f"the model file holds the tensor {min(self._unused)!r}, "
                "which belongs to a feature that jmodels lacks"
            )

    def store(self, memory: memoryview) -> Store:
        """Finds each matrix in memory that has this layout."""
        whole = np.frombuffer(memory, np.uint8)
        assert len(whole) == self.size
        return {m: whole[at.offset : at.offset + m.size] for m, at in self._placements.items()}

    @contextmanager
    def filling(self, store: Store, threads: int) -> Iterator[None]:
        """Packs every matrix into a zeroed store, on other threads while the body runs."""
        executor = ThreadPoolExecutor(threads)
        try:
            with progress("loading", self.size, "B") as advance:
                pieces = [
                    executor.submit(_pack_piece, matrix, store[matrix], placement, expert, rows)
                    for matrix, placement in self._placements.items()
                    for expert in range(matrix.stack)
                    for rows in _pieces(matrix)
                ]
                yield
                for piece in pieces:
                    advance(piece.result())
        finally:
            executor.shutdown(cancel_futures=True)


def _not_finite(tensor: Tensor) -> JModelsError:
    """Clamps and soft caps could hide such a weight from the check on the logits."""
    return JModelsError(
        f"tensor {tensor.name} holds weights that are not finite; the model file is damaged"
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """GGUF does not tell a matrix of one row from a vector."""
    return [size for size in shape[:-1] if size != 1] + [shape[-1]]


def _pieces(matrix: Matrix) -> Iterator[slice]:
    step = round_up(PIECE_BYTES * PANEL // matrix.panel_bytes + 1, STRIP)
    return (slice(first, first + step) for first in range(0, matrix.rows, step))


def _pack_piece(
    matrix: Matrix, memory: Bytes, source: _Placement, expert: int, piece: slice
) -> int:
    tensor, rows = source.tensor, source.rows[piece]
    offset = expert * len(tensor.rows) // matrix.stack
    span = slice(offset + rows[0], offset + rows[-1] + 1)
    picked = span if isinstance(rows, range) else offset + rows
    as_stored = matrix.format == FORMATS.get(tensor.type.name)
    stored = tensor.rows[picked] if as_stored else tensor.dequantize(picked).view(np.uint8)
    if not matrix.pack(memory, stored, piece.start, expert):
        raise _not_finite(tensor)
    tensor.release(span.start, span.stop)
    return len(rows) * matrix.panel_bytes // PANEL
