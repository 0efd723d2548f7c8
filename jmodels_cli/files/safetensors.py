"""Reads a folder that holds a model as transformers saves it."""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from jmodels_cli.errors import JModelsError
from jmodels_cli.system.files import check_regular

FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
MAX_JSON_BYTES = 128 << 20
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
INDEX_FILE = "model.safetensors.index.json"
MODULES_FILE = "modules.json"  # sentence-transformers lists here what follows the model.
POOLING_FILES = MODULES_FILE, "sentence_bert_config.json", "1_Pooling/config.json"
ENCODER_TYPES = "bert", "roberta", "xlm-roberta"
COMPANION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
    *POOLING_FILES,
)


@dataclass(frozen=True)
class SourceTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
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
            columns = self.data.reshape(self.shape[1], self.shape[0], -1)
            return columns[:, rows].swapaxes(0, 1).reshape(len(rows), -1)
        return self.data.reshape(self.shape[0], -1)[rows]

    def floats(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        values = dequantize(self.stored(rows), GGMLQuantizationType[self.dtype])
        return values.reshape(len(rows), *self.shape[1:])


def neighbouring_pairs(rows: int, head_size: int) -> NDArray[np.intp]:
    """Orders the rows of queries or keys as GGUF's llama has them. transformers pairs a head's two
    halves for RoPE, and that pairs neighbours."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def check_companion(path: Path) -> None:
    """Refuses one of the files beside the weights, if it would be unsafe to read whole."""
    check_regular(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise JModelsError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes")


def load_json(path: Path) -> Any:
    try:
        check_companion(path)
        return json.loads(path.read_bytes())
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise JModelsError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    if not isinstance(value := load_json(path), dict):
        raise JModelsError(f"{path} must hold a JSON object")
    return value


def weight_files(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX_FILE, optional=True).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and name.isprintable() for name in weight_map.values()
    ):
        raise JModelsError(
            f"the weight_map in {folder / INDEX_FILE} must name a file for each tensor"
        )
    return sorted({Path(name).name for name in weight_map.values()}) or ["model.safetensors"]


def read_tensors(folder: Path, sizes: Mapping[str, int]) -> list[SourceTensor]:
    """The files that have one of the `sizes` hold only their headers so far."""
    names = weight_files(folder)
    return [tensor for name in names for tensor in read_file(folder / name, sizes.get(name))]


def header_length(start: bytes) -> int:
    return 8 + int.from_bytes(start[:8], "little")


def read_file(path: Path, size: int | None = None) -> list[SourceTensor]:
    """Maps a file, which holds the header's length, the header as JSON, and then the data."""
    try:
        check_regular(path)
        data = np.asarray(np.memmap(path, mode="r"))
        start = header_length(data[:8].tobytes())
        if start > min(len(data), MAX_JSON_BYTES):
            raise ValueError("it has no header; if it is a Git LFS pointer, run `git lfs pull`")
        header = json.loads(data[8:start].tobytes())
        data = data if size is None else np.broadcast_to(np.uint8(0), size)
        header.pop("__metadata__", None)
        tensors, taken = {}, start
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            first, end = (start + offset for offset in entry["data_offsets"])
            if not taken <= first <= end:
                raise ValueError(f"tensor {name!r} overlaps another")
            if (taken := end) > len(data):
                raise JModelsError(f"{path} is cut off; download it again")
            shape = tuple(entry["shape"])
            tensors[name] = SourceTensor(name, str(entry["dtype"]), shape, data[first:end])
        return [tensors[name] for name in header]
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    except MALFORMED as error:
        raise JModelsError(f"{path} is not a safetensors file: {error}") from None
