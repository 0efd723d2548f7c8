"""Writes a GGUF file, whose tensors are quantized a piece at a time on all cores."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from jmodels_cli.engine.native import Bytes
from jmodels_cli.engine.quantizers import quantize, quantize_guided, takes_guide
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.tensor_types import TYPES, TensorType, dequantize, row_bytes
from jmodels_cli.reporting import log, progress
from jmodels_cli.store.convert.importance import Moments, MomentSource, moments_for
from jmodels_cli.system.files import file_stamp, replacing
from jmodels_cli.system.resources import default_threads

PIECE_VALUES = 1 << 20
PIECES_FOR_EACH_THREAD = 4  # So many may wait to be written, which bounds the memory.
MOST_TERNARY_ERROR = 0.01  # It is a share of the largest weight, and allows for BF16's rounding.


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: TensorType
    shape: tuple[int, ...]
    # It returns some of the rows, or of a vector's elements, with the name of their type. That is
    # a float type, unless it is this tensor's own.
    read: Callable[[slice], tuple[Bytes, str]]
    is_copied: bool = False
    moments: Moments | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.type, self.shape[-1])

    @property
    def takes_guide(self) -> bool:
        return not self.is_copied and takes_guide(self.type.name)

    def pieces(self) -> Iterator[slice]:
        """No piece has rows of two experts."""
        if len(self.shape) == 1:
            yield slice(None)
            return
        *_, rows, columns = self.shape
        if len(self.shape) > 3:  # A convolution's kernels are too small to be pieces.
            rows = math.prod(self.shape[:-1])
        step = PIECE_VALUES // columns + 1
        for start in range(0, math.prod(self.shape[:-1]), rows):
            for first in range(start, start + rows, step):
                yield slice(first, min(first + step, start + rows))

    def stored(self, piece: slice) -> Bytes:
        rows, kind = self.read(piece)
        if self.is_copied:
            return rows
        if self.moments:
            guide = self.moments.guide(piece.start // self.shape[-2])
            stored = quantize_guided(rows, kind, self.type.name, guide)
        else:
            stored = quantize(rows, kind, self.type.name)
        if stored is None:
            raise JModelsError(
                f"tensor {self.name!r} holds weights that are not finite as {self.type.name}"
            )
        if self.type.name.startswith("TQ"):
            self._check_ternary(dequantize(rows, TYPES[kind]), stored)
        return stored

    def _check_ternary(self, weights: NDArray[np.float32], stored: Bytes) -> None:
        errors = dequantize(stored.reshape(len(weights), -1), self.type) - weights
        if np.abs(errors).max() > MOST_TERNARY_ERROR * np.abs(weights).max():
            raise JModelsError(
                f"{self.type.name} is only for models that were trained with three values of "
                f"weight, and {self.name} has more; choose Q4_K_M or another type"
            )


# From a type, and whether its rounding will be guided, to a writer that has the keys, and tensors.
Plan = Callable[[str, bool], tuple[GGUFWriter, list[PlannedTensor]]]


def write_model(plan: Plan, out: Path, type_name: str, source: MomentSource | None) -> None:
    """To measure moments, it first writes Q8_0 under the same name. That runs several times as fast
    as floats, and its inputs are nearly the same."""
    if callable(source):
        write_file(*plan("Q8_0", False), out)
        source = source(GGUFFile(out))
    writer, tensors = plan(type_name, source is not None)
    if source is not None:
        tensors = _with_moments(tensors, source)
        writer.add_uint32("quantize.imatrix.entries_count", len(source))
    write_file(writer, tensors, out)


def _with_moments(
    tensors: list[PlannedTensor], known: Mapping[str, Moments]
) -> list[PlannedTensor]:
    found = {t.name: moments_for(t.name, t.shape, known) for t in tensors if t.takes_guide}
    in_layers = [name for name in found if name.startswith("blk.")]
    lacking = [name for name in in_layers if not found[name]]
    if lacking and lacking == in_layers:
        raise JModelsError(f"the importance matrix is for another model: it lacks {lacking[0]}")
    if lacking:
        log.warning(
            "%d of %d matrices, such as %s, have no importance, and are rounded plainly",
            len(lacking),
            len(in_layers),
            lacking[0],
        )
    return [replace(tensor, moments=found.get(tensor.name)) for tensor in tensors]


@contextmanager
def writing(out: Path, sources: Sequence[Path], overwrite: bool) -> Iterator[Path]:
    """Yields a temporary name, which becomes `out` unless a source has changed meanwhile. A
    training run may be saving there, and the result would hold the weights of two steps."""
    before = list(map(file_stamp, sources))
    with replacing(out, sources=sources, overwrite=overwrite) as temporary:
        yield temporary
        for source, stamp in zip(sources, before, strict=True):
            if not source.exists() or file_stamp(source) != stamp:
                raise JModelsError(f"{source} changed while it was being converted; try again")


def write_header(writer: GGUFWriter, tensors: list[PlannedTensor]) -> None:
    """Writes the keys that the writer has been given, and the table of tensors."""
    for tensor in tensors:
        # Given bytes, the writer would work out the shape, which it cannot do for every type.
        kind: Any = tensor.type
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.int8), tensor.size, kind)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def write_file(writer: GGUFWriter, tensors: list[PlannedTensor], out: Path) -> None:
    write_header(writer, tensors)
    total = sum(tensor.size for tensor in tensors)
    # The writer would use NumPy's `tofile`, which can miss a full disk.
    with (
        out.open("ab") as file,
        progress("converting", total, "B") as advance,
        closing(_stored_pieces(tensors)) as pieces,
    ):
        for is_first, stored in pieces:
            if is_first:
                writer.write_padding(file, file.tell())
            advance(file.write(stored.data))
        writer.write_padding(file, file.tell())


def _stored_pieces(tensors: list[PlannedTensor]) -> Generator[tuple[bool, Bytes], None, None]:
    """Yields each piece in order, and whether a tensor starts with it."""
    threads = default_threads()
    waiting = deque[tuple[bool, Future[Bytes]]]()
    with ThreadPoolExecutor(threads) as executor:
        for tensor in tensors:
            for piece in tensor.pieces():
                waiting.append((not piece.start, executor.submit(tensor.stored, piece)))
                if len(waiting) > PIECES_FOR_EACH_THREAD * threads:
                    is_first, future = waiting.popleft()
                    yield is_first, future.result()
        yield from ((is_first, future.result()) for is_first, future in waiting)
