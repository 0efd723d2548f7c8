"""Writes a GGUF file, whose tensors are quantized a piece at a time on all cores."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from gguf.quants import quant_shape_to_byte_shape

from jmodels_cli.engine.native import Bytes, quantize
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import progress
from jmodels_cli.system.files import file_stamp, replacing
from jmodels_cli.system.resources import default_threads

PIECE_VALUES = 1 << 20
PIECES_FOR_EACH_THREAD = 4  # So many may wait to be written, which bounds the memory.


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    # It returns some of the rows, or of a vector's elements, with the name of their type. That is
    # a float type, unless it is this tensor's own.
    read: Callable[[slice], tuple[Bytes, str]]
    is_copied: bool = False

    @property
    def size(self) -> int:
        return math.prod(quant_shape_to_byte_shape(self.shape, self.type))

    def pieces(self) -> Iterator[slice]:
        if len(self.shape) == 1:
            return iter([slice(None)])
        step = PIECE_VALUES // self.shape[-1] + 1
        return (slice(first, first + step) for first in range(0, math.prod(self.shape[:-1]), step))

    def stored(self, piece: slice) -> Bytes:
        rows, kind = self.read(piece)
        stored = rows if self.is_copied else quantize(rows, kind, self.type.name)
        if stored is None:
            raise JModelsError(
                f"tensor {self.name!r} holds weights that are not finite as {self.type.name}"
            )
        return stored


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
        shape = quant_shape_to_byte_shape(tensor.shape, tensor.type)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), tensor.size, tensor.type)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def write_file(writer: GGUFWriter, out: Path, tensors: list[PlannedTensor]) -> None:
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
    threads, waiting = default_threads(), deque[tuple[bool, Future[Bytes]]]()
    with ThreadPoolExecutor(threads) as executor:
        for tensor in tensors:
            for piece in tensor.pieces():
                waiting.append((not piece.start, executor.submit(tensor.stored, piece)))
                if len(waiting) > PIECES_FOR_EACH_THREAD * threads:
                    is_first, future = waiting.popleft()
                    yield is_first, future.result()
        yield from ((is_first, future.result()) for is_first, future in waiting)
