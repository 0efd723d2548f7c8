"""A folder that holds a model as transformers saves it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from jmodels_cli.errors import JModelsError

INDEX_FILE = "model.safetensors.index.json"
COMPANION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
)


@dataclass(frozen=True)
class SourceTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
    by_column: bool = False  # a matrix whose data is transposed, as GPT-2's are

    def floats(self, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        """Some rows of a matrix, or some elements of a vector."""
        if self.dtype not in ("F32", "F16", "BF16"):
            raise JModelsError(
                f"tensor {self.name!r} has type {self.dtype!r}; convert an unquantized model"
            )
        kind = GGMLQuantizationType[self.dtype]
        if len(self.data) != math.prod(self.shape) * GGML_QUANT_SIZES[kind][1]:
            raise JModelsError(f"the size of tensor {self.name!r} does not match its shape")
        if self.by_column:
            columns = self.data.reshape(self.shape[1], self.shape[0], -1)
            stored = columns[:, rows].swapaxes(0, 1).reshape(len(rows), -1)
        else:
            stored = self.data.reshape(self.shape[0], -1)[rows]
        return dequantize(stored, kind).reshape(len(rows), *self.shape[1:])


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise JModelsError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise JModelsError(f"{path} must hold a JSON object")
    return value


def weight_files(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX_FILE, optional=True).get("weight_map", {})
    return sorted({Path(name).name for name in weight_map.values()}) or ["model.safetensors"]


def read_tensors(folder: Path) -> list[SourceTensor]:
    return [tensor for name in weight_files(folder) for tensor in _read_file(folder / name)]


def _read_file(path: Path) -> list[SourceTensor]:
    """The file is a header's length, the header as JSON, and the data."""
    try:
        data = np.asarray(np.memmap(path, mode="r"))
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        if start > len(data):
            raise ValueError("it has no header; if it is a Git LFS pointer, run `git lfs pull`")
        header = json.loads(data[8:start].tobytes())
        header.pop("__metadata__", None)
        tensors = []
        for name, entry in header.items():
            first, end = (start + offset for offset in entry["data_offsets"])
            if end > len(data):
                raise JModelsError(f"{path} is cut off; download it again")
            tensors.append(
                SourceTensor(name, entry["dtype"], tuple(entry["shape"]), data[first:end])
            )
        return tensors
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise JModelsError(f"{path} is not a safetensors file: {error}") from None
