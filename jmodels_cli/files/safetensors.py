"""Reads a folder that holds a model as transformers saves it."""

import json
import math
import operator
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.parts import MAX_JSON_BYTES, weight_files
from jmodels_cli.files.source import FileRows, SourceFile
from jmodels_cli.system.files import check_regular

FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
# JSON of the wrong form raises one of these, in our code or in the gguf package's.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


@dataclass(frozen=True)
class SourceTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: FileRows | NDArray[np.uint8]  # Each row is one byte.
    by_column: bool = False  # The matrix is stored transposed, as GPT-2's are.

    def check(self) -> None:
        if self.dtype not in FLOAT_BYTES:
            raise JModelsError(
                f"tensor {self.name!r} has type {self.dtype!r}; convert an unquantized model"
            )
        is_shape = len(self.shape) in (1, 2) and all(type(n) is int and n > 0 for n in self.shape)
        if not is_shape or len(self.data) != math.prod(self.shape) * FLOAT_BYTES[self.dtype]:
            raise JModelsError(f"the size of tensor {self.name!r} does not match its shape")

    def stored(self, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        """Returns some rows of a matrix, or elements of a vector. `check` must have passed."""
        if self.by_column:
            columns = self.data[:].reshape(self.shape[1], self.shape[0], -1)
            return columns[:, rows].swapaxes(0, 1).reshape(len(rows), -1)
        size = len(self.data) // self.shape[0]
        first = int(rows.min())
        last = int(rows.max())
        return self.data[first * size : (last + 1) * size].reshape(-1, size)[rows - first]

    def floats(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        values = dequantize(self.stored(rows), GGMLQuantizationType[self.dtype])
        return values.reshape(len(rows), *self.shape[1:])


def neighbouring_pairs(rows: int, head_size: int) -> NDArray[np.intp]:
    """Orders the rows of queries or keys as GGUF's llama has them. transformers pairs a head's two
    halves for RoPE, and that pairs neighbours."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def read_tensors(folder: Path, sizes: Mapping[str, int]) -> list[SourceTensor]:
    """The files that have one of the `sizes` hold only their headers so far."""
    names = weight_files(folder)
    return [tensor for name in names for tensor in read_file(folder / name, sizes.get(name))]


def header_length(start: bytes) -> int:
    return 8 + int.from_bytes(start[:8], "little")


def read_file(path: Path, size: int | None = None) -> list[SourceTensor]:
    """Opens a file, which holds the header's length, the header as JSON, and then the data."""
    try:
        check_regular(path)
        source = SourceFile(path)
        content = FileRows(source, 0, (source.size, 1))
        start = header_length(content[:8].tobytes())
        if start > min(source.size, MAX_JSON_BYTES):
            raise ValueError("it has no header; if it is a Git LFS pointer, run `git lfs pull`")
        header = json.loads(content[8:start].tobytes())
        header.pop("__metadata__", None)
        tensors = {}
        taken = start
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            first, end = (start + offset for offset in entry["data_offsets"])
            if not taken <= first <= end:
                raise ValueError(f"tensor {name!r} overlaps another")
            if (taken := end) > (source.size if size is None else size):
                raise JModelsError(f"{path} is cut off; download it again")
            length = operator.index(end - first)
            stored = FileRows(source, operator.index(first), (length, 1))
            data = stored if size is None else np.broadcast_to(np.uint8(0), length)
            tensors[name] = SourceTensor(name, str(entry["dtype"]), tuple(entry["shape"]), data)
        return [tensors[name] for name in header]
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    except MALFORMED as error:
        raise JModelsError(f"{path} is not a safetensors file: {error}") from None
