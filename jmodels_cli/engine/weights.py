"""From a file's tensors to packed matrices.

A layout says which matrices there are, and at which offset each lies. A store is memory
in that layout. It holds no pointers and is the same for every instruction set, so it does not
matter whether it was just filled or is mapped from a file.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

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
from jmodels_cli.files.tensor_types import TYPES
from jmodels_cli.options import KV_TYPES, POLICIES
from jmodels_cli.reporting import progress

# Raise it with any change to a logit's bits, or to the layout of a KV page or a recurrent state.
NUMERICS_VERSION = 1
# A piece is held both as read and as packed for a moment, which adds this to the peak.
PIECE_BYTES = 8 << 20
# A per-channel row sums in int32.
MAX_PER_CHANNEL_COLUMNS = (1 << 31) // (127 * 127)
CACHE_LINE = 64

Rows = range | NDArray[np.intp]
Store = Mapping["Matrix", Bytes]


@dataclass(frozen=True)
class Numerics:
    """All that a model's logits depend on, beside its file and NUMERICS_VERSION."""

    policy: str = "packed"
    kv_type: str = "f16"
    rope_factors: str | None = None  # LongRoPE picks this tensor by the context size.
    adapter: str | None = None  # This is a hash of a LoRA adapter and its scale.

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise JModelsError(f"unknown policy {self.policy!r}; choose from {', '.join(POLICIES)}")
        if self.kv_type not in KV_TYPES:
            raise JModelsError(
                f"unknown KV type {self.kv_type!r}; choose from {', '.join(KV_TYPES)}"
            )

    @property
    def int8_cache(self) -> bool:
        return self.kv_type == "q8"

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


DEFAULT_NUMERICS = Numerics()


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
        scale_bytes = 4 * rows if self.per_channel else 0
        return rows // PANEL * self.panel_bytes + scale_bytes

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


@dataclass(frozen=True)
class Piece:
    """Some whole strips of one expert's matrix, which can be packed apart from the rest."""

    matrix: Matrix
    source: _Placement
    expert: int
    strips: slice  # It counts the matrix's rows.

    @property
    def alone(self) -> Matrix:
        """The same rows as a matrix of their own."""
        return replace(self.matrix, rows=len(self.source.rows[self.strips]), stack=1)

    def spans(self) -> list[tuple[int, int]]:
        """Returns the offset and size in the store of its panels, and of any scales."""
        matrix = self.matrix
        start = self.source.offset
        first = self.expert * padded(matrix.rows) + self.strips.start
        rows = padded(self.alone.rows)
        panels = start + first // PANEL * matrix.panel_bytes, rows // PANEL * matrix.panel_bytes
        scales = start + matrix.size - 4 * (padded(matrix.rows) - first), 4 * rows
        return [panels, scales] if matrix.per_channel else [panels]

    @property
    def run(self) -> slice:
        """The run of the tensor's rows that holds it."""
        rows = self.source.rows[self.strips]
        offset = self.expert * len(self.source.tensor.rows) // self.matrix.stack
        if isinstance(rows, range):
            return slice(offset + rows.start, offset + rows.stop)
        return slice(offset + rows.min(), offset + rows.max() + 1)

    def pack(self, memory: Bytes, is_alone: bool = False) -> int:
        """Fills its place in the matrix's zeroed memory, or in its own. Returns its size."""
        tensor = self.source.tensor
        rows = self.source.rows[self.strips]
        stored = tensor.rows[self.run]
        if not isinstance(rows, range):
            stored = stored[rows - rows.min()]
        if self.matrix.format != FORMATS.get(tensor.type.name):
            stored = replace(tensor, rows=stored).dequantize().view(np.uint8)
        if is_alone:
            is_finite = self.alone.pack(memory, stored)
        else:
            is_finite = self.matrix.pack(memory, stored, self.strips.start, self.expert)
        if not is_finite:
            raise _not_finite(tensor)
        return self.alone.size


class MappedStore(dict[Matrix, Bytes]):
    """A store that lies in a file, whose pages may not be in memory."""

    check: Callable[[], None]  # It raises if the file has changed.


class Layout:
    """Matrices, each at an offset in a store."""

    def __init__(self) -> None:
        self.size = 0  # A store takes this many bytes.
        self.placements: dict[Matrix, _Placement] = {}

    def place(self, matrix: Matrix, tensor: Tensor, rows: Rows) -> None:
        self.placements[matrix] = _Placement(self.size, tensor, rows)
        self.size += round_up(matrix.size, CACHE_LINE)

    def subset(self, matrices: Iterable[Matrix]) -> "Layout":
        """Lays some of the matrices out anew, in the order given."""
        layout = Layout()
        for matrix in matrices:
            layout.place(matrix, self.placements[matrix].tensor, self.placements[matrix].rows)
        return layout

    def pieces(self) -> Iterator[Piece]:
        for matrix, placement in self.placements.items():
            step = round_up(PIECE_BYTES * PANEL // matrix.panel_bytes + 1, STRIP)
            for expert, first in product(range(matrix.stack), range(0, matrix.rows, step)):
                yield Piece(matrix, placement, expert, slice(first, first + step))

    def store(self, memory: memoryview) -> Store:
        """Finds each matrix in memory that has this layout."""
        whole = np.frombuffer(memory, np.uint8)
        assert len(whole) == self.size
        return {m: whole[at.offset : at.offset + m.size] for m, at in self.placements.items()}

    def filling(self, store: Store, threads: int) -> AbstractContextManager[None]:
        """Packs every matrix into a zeroed store, on other threads while the body runs."""
        tasks = (partial(piece.pack, store[piece.matrix]) for piece in self.pieces())
        return in_background("loading", self.size, tasks, threads)


class Weights(Layout):
    """An architecture asks for its tensors first. Nothing large is read until `filling`."""

    def __init__(self, tensors: Mapping[str, Tensor], numerics: Numerics) -> None:
        super().__init__()
        self.numerics = numerics
        # A tied embedding is held once, and so is a layer that runs again.
        self._held: dict[tuple[str, range], Matrix] = {}
        self.read: set[str] = set()
        self._tensors = tensors
        self._unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def padding(self) -> int:
        """The part of `size` that only fills strips up."""
        return sum(m.size - m.size // padded(m.rows) * m.rows for m in self.placements)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            hint = "" if self._tensors else "; it holds only a vocabulary"
            raise JModelsError(f"the model file lacks the tensor {name}{hint}")
        return self._tensors[name].shape

    def rows_of(self, name: str) -> int:
        """A vector counts as one row."""
        shape = self.shape(name)
        return shape[-2] if len(shape) > 1 else 1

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
        self.read.add(name)
        return self._tensors[name]

    def floats(self, name: str, *shape: int) -> Floats:
        """Returns a copy of a small tensor."""
        tensor = self.mapped(name, *shape)
        values = tensor.dequantize().reshape(shape).copy()
        if not np.isfinite(values).all():
            raise _not_finite(tensor)
        return values

    def matrix(self, name: str, *shape: int, part: Rows | None = None) -> Matrix:
        """The shape is rows and columns, after the number of experts if there are any."""
        tensor = self.mapped(name, *shape)
        picked = range(shape[-2]) if part is None else part
        if not isinstance(picked, range):
            return self._new_matrix(tensor, shape, picked)
        if (name, picked) not in self._held:
            self._held[name, picked] = self._new_matrix(tensor, shape, picked)
        return self._held[name, picked]

    def transposed(self, name: str, stack: int, rows: int, columns: int, part: range) -> Matrix:
        """Returns the same part of each matrix in a stack, transposed. Blocks run along rows, so it
        is held as float32."""
        source = self.mapped(name, stack * rows, columns)
        shape = stack, columns, len(part)
        tensor = Tensor(name, TYPES["F32"], shape, _TransposedRows(source, rows, part))
        return self._new_matrix(tensor, shape, range(columns))

    def derived(self, name: str, values: Floats) -> Matrix:
        """Returns a matrix that was worked out from small tensors."""
        rows = np.ascontiguousarray(values, np.float32).view(np.uint8)
        tensor = Tensor(name, TYPES["F32"], values.shape, rows)
        return self._new_matrix(tensor, values.shape, range(len(values)))

    def stacked(self, name: str, stack: int, rows: int, columns: int, part: range) -> Matrix:
        """Returns the same part of each matrix in a stack, which the file has as one matrix."""
        return self._new_matrix(
            self.mapped(name, stack * rows, columns), (stack, rows, columns), part
        )

    def _new_matrix(self, tensor: Tensor, shape: tuple[int, ...], picked: Rows) -> Matrix:
        *experts, _, columns = shape
        kind = tensor.type.name
        matrix = Matrix(
            len(picked),
            columns,
            FORMATS[kind if self.numerics.packs(kind) else "F32"],
            math.prod(experts),
            not experts and self.numerics.requantizes(kind, columns),
        )
        self.place(matrix, tensor, picked)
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


@dataclass(frozen=True)
class _TransposedRows:
    source: Tensor
    rows: int  # Each matrix of the source's stack has this many.
    part: range

    def __len__(self) -> int:
        return len(self.source.rows) // self.rows * self.source.shape[-1]

    def __getitem__(self, picked: slice | NDArray[np.intp], /) -> Bytes:
        """It takes a run of rows within one matrix, as a piece is."""
        assert isinstance(picked, slice)
        index, first = divmod(picked.start, self.source.shape[-1])
        start = index * self.rows
        floats = self.source.dequantize(slice(start + self.part.start, start + self.part.stop))
        return floats.T[first : first + picked.stop - picked.start].copy().view(np.uint8)


@contextmanager
def in_background(
    label: str, size: int, tasks: Iterable[Callable[[], int]], threads: int
) -> Iterator[None]:
    """Runs tasks on other threads while the body runs. Each returns its share of `size` bytes."""
    executor = ThreadPoolExecutor(threads)
    try:
        with progress(label, size, "B") as advance:
            futures = list(map(executor.submit, tasks))
            yield
            for future in futures:
                advance(future.result())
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
