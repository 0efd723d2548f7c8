"""A GGUF model on disk: its metadata, and its tensors mapped from one file or several shards."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.files.ollama import standardize
from jmodels_cli.files.reader import BulkReader, CutOffError
from jmodels_cli.files.tensor import Tensor
from jmodels_cli.system.files import check_regular, drop_pages

SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

_OLD_GGML = "is in the old GGML format; download a GGUF version of the model"
_FOREIGN_STARTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; run `git lfs pull`",
    b"<": "is a web page, not a model; download the file itself, from its /resolve/ link",
    b"lmgg": _OLD_GGML,
    b"fmgg": _OLD_GGML,
    b"tjgg": _OLD_GGML,
    b"pk\x03\x04": "is a zip archive or a PyTorch checkpoint; jmodels reads GGUF and safetensors",
}


class GGUFFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        paths, readers = [path], [_read(path)]
        shard_count = Metadata(readers[0].values()).integer("split.count", 1, least=0)
        if shard_count > 1:
            paths = _find_shards(path)
            readers = [_read(shard) for shard in paths]
        # Hashing the weights would take longer than loading them. No write leaves ctime as it was.
        self.identity = [
            (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for stat in map(Path.stat, paths)
        ]
        self.size = sum(len(reader.data) for reader in readers)
        self.tensors = {tensor.name: tensor for reader in readers for tensor in _tensors(reader)}
        if len(self.tensors) < sum(len(reader.tensors) for reader in readers):
            raise JModelsError(f"two shards of {path} hold the same tensor; download them again")
        keys = readers[0].values()
        standardize(keys, self.tensors)
        self.metadata = Metadata(keys)


def shard_names(name: str) -> list[str]:
    """The names of all shards of the set that `name` belongs to; just `name` for a whole file."""
    if not (match := SHARD_NAME.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(max(1, int(match[2])))]


def _find_shards(path: Path) -> list[Path]:
    shards = [path.with_name(name) for name in shard_names(path.name)]
    if len(shards) < 2:
        raise JModelsError(f"{path} is one shard of several; keep their -00001-of-0000N.gguf names")
    for shard in shards:
        if not shard.exists():
            raise JModelsError(f"the shard {shard} is missing; download it beside the others")
    return shards


def _read(path: Path) -> BulkReader:
    try:
        check_regular(path)
        with path.open("rb") as file:
            _check_start(path, file.read(64))
        return BulkReader(path)
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    except CutOffError:
        raise JModelsError(
            f"{path} is cut off: it ends after {path.stat().st_size} bytes; download it again"
        ) from None
    except (ValueError, KeyError) as error:
        raise JModelsError(f"{path} is not a GGUF file that jmodels can read: {error}") from None


def _check_start(path: Path, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise JModelsError(f"{path} is empty; download it again")
    if start[8:10] == b'{"':
        raise JModelsError(f"{path} is a safetensors file; name the folder that holds it")
    for prefix, reason in _FOREIGN_STARTS.items():
        if start.lstrip().lower().startswith(prefix):
            raise JModelsError(f"{path} {reason}")
    raise JModelsError(f"{path} is not a GGUF file")


def _tensors(reader: BulkReader) -> list[Tensor]:
    mapping: Any = reader.data.base
    tensors = []
    for stored in reader.tensors:
        shape = tuple(reversed(stored.shape.tolist()))
        rows = stored.data.view(np.uint8).reshape(stored.n_elements // shape[-1], -1)
        tensors.append(
            Tensor(stored.name, stored.tensor_type, shape, rows, mapping, stored.data_offset)
        )
    drop_pages(mapping, 0, len(mapping))  # The header has been copied out.
    return tensors
