"""Opens a GGUF model: its metadata, and its tensors, in one file or several shards."""

import copy
import hashlib
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.files.ollama import standardize
from jmodels_cli.files.ollama_vision import projector_within
from jmodels_cli.files.overrides import NO_OVERRIDES, Overrides
from jmodels_cli.files.parts import shard_names
from jmodels_cli.files.source import FileRows, SourceFile
from jmodels_cli.files.tensor_types import (
    BLOCKS,
    TYPES_BY_CODE,
    BonsaiType,
    TensorType,
    dequantize,
    row_bytes,
)
from jmodels_cli.system.files import check_regular

MAX_ENTRIES = 1 << 16
MAX_STRINGS = 1 << 23
MAX_VALUE_BYTES = 1 << 28
MAX_DIMENSIONS = 4
WINDOW_BYTES = 1 << 18  # The header is read this much at a time.

_OLD_GGML = "is in the old GGML format; download a GGUF version of the model"
_FOREIGN_STARTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; run `git lfs pull`",
    b"<": "is a web page, not a model; download the file itself, from its /resolve/ link",
    b"lmgg": _OLD_GGML,
    b"fmgg": _OLD_GGML,
    b"tjgg": _OLD_GGML,
    b"pk\x03\x04": "is a zip archive or a PyTorch checkpoint; jmodels reads GGUF and safetensors",
}


class StoredRows(Protocol):
    """The bytes of each of a tensor's rows, which are read as they are picked."""

    def __len__(self) -> int: ...

    def __getitem__(self, picked: slice | NDArray[np.intp], /) -> NDArray[np.uint8]: ...


@dataclass(frozen=True)
class Tensor:
    """A tensor as its file stores it."""

    name: str
    type: TensorType
    shape: tuple[int, ...]  # The outermost side is first, so a matrix is (rows, columns).
    rows: StoredRows

    @property
    def size(self) -> int:
        return len(self.rows) * row_bytes(self.type, self.shape[-1])

    def dequantize(self, rows: slice | NDArray[np.intp] = slice(None)) -> NDArray[np.float32]:
        try:
            # A damaged scale gives NaN, which the caller reports.
            with np.errstate(all="ignore"):
                return dequantize(self.rows[rows], self.type)
        except NotImplementedError:
            raise self.unknown_type() from None

    def unknown_type(self) -> JModelsError:
        return JModelsError(
            f"tensor {self.name!r} has type {self.type.name}, which jmodels cannot run; "
            "use another quantization of this model"
        )


@dataclass(frozen=True)
class Setup:
    """What a model's name adds to its file, as one of Ollama's does."""

    keys: Mapping[str, Any]
    projector: Path | None = None
    adapter: Path | None = None

    @property
    def digest(self) -> str | None:
        """Names it in the fingerprint of stored answers."""
        if not self.keys:
            return None
        return f"setup-{hashlib.sha256(ascii(self.keys).encode()).hexdigest()[:16]}"


class GGUFFile:
    """A checked model file. `identity` changes whenever any of its shards does."""

    setup = Setup({})

    def __init__(self, path: Path, overrides: Overrides = NO_OVERRIDES) -> None:
        self.path = path
        self.overrides = overrides
        paths = [path]
        readers = [_read(path)]
        shard_count = Metadata(readers[0].values()).integer("split.count", 1, least=0)
        if shard_count > 1:
            paths = _find_shards(path)
            readers = [_read(shard) for shard in paths]
        self.sources = [reader.source for reader in readers]
        self.identity = [source.identity for source in self.sources]
        self.paths = paths
        self._join(readers)

    def stored_keys(self) -> dict[str, bytes]:
        """Returns the type and value of each key, exactly as the file has them."""
        return _read(self.paths[0]).stored_values()

    def _join(self, readers: Sequence["BulkReader"]) -> None:
        tensors = [tensor for reader in readers for tensor in reader.found]
        self.size = sum(reader.size for reader in readers)
        self.tensors = {tensor.name: tensor for tensor in tensors}
        if len(self.tensors) < len(tensors):
            raise JModelsError(
                f"two shards of {self.path} hold the same tensor; download them again"
            )
        keys = readers[0].values()
        standardize(keys, self.tensors)
        self._keys = keys
        self.metadata = self._metadata()

    def with_overrides(self, overrides: Overrides) -> "GGUFFile":
        twin = copy.copy(self)
        twin.overrides = overrides
        twin.metadata = twin._metadata()
        return twin

    def with_setup(self, setup: Setup) -> "GGUFFile":
        twin = copy.copy(self)
        twin.setup = setup
        twin.metadata = twin._metadata()
        return twin

    def projector(self) -> "GGUFFile | None":
        """Returns the projector that the file holds beside its model, as if that were a file."""
        if not (parts := projector_within(self._keys, self.tensors)):
            return None
        twin = copy.copy(self)
        twin._keys, twin.tensors = parts
        twin.metadata = Metadata(twin._keys)
        return twin

    def _metadata(self) -> Metadata:
        keys = {**self._keys, **self.setup.keys}
        self.overrides.apply(keys)
        return Metadata(keys)


class Preview(GGUFFile):
    """A model of which only the headers are at hand. `path` is where it would be."""

    def __init__(self, path: Path, headers: Sequence["HeaderReader"]) -> None:
        self.path = path
        self.overrides = NO_OVERRIDES
        self.paths = []
        self.sources = []
        self.identity = []
        self._join(headers)


class _AbsentTensor(Tensor):
    def dequantize(self, rows: slice | NDArray[np.intp] = slice(None)) -> NDArray[np.float32]:
        """Returns ones, which pass every check of a model's small tensors."""
        return np.ones((len(self.rows[rows]), self.shape[-1]), np.float32)


def _zero_rows(tensor: Tensor) -> NDArray[np.uint8]:
    return np.broadcast_to(
        np.uint8(0), (len(tensor.rows), row_bytes(tensor.type, tensor.shape[-1]))
    )


def _find_shards(path: Path) -> list[Path]:
    shards = [path.with_name(name) for name in shard_names(path.name)]
    if len(shards) < 2:
        raise JModelsError(f"{path} is one shard of several; keep their -00001-of-0000N.gguf names")
    for shard in shards:
        if not shard.exists():
            raise JModelsError(f"the shard {shard} is missing; download it beside the others")
    return shards


class CutOffError(Exception):
    """The file ends before something that it describes."""


class BulkReader(GGUFReader):
    """The gguf package's reader, made to check what a file claims and to read each array in one
    go. The stock reader makes NumPy views for every element, which takes seconds. It also maps the
    file, and this one leaves that mapping untouched."""

    def __init__(self, path: Path, size: int | None = None) -> None:
        self.source = SourceFile(path)
        self.size = self.source.size if size is None else size
        self.found: list[Tensor] = []
        self._arrays: dict[int, Any] = {}
        self._window = b""
        self._window_start = 0
        super().__init__(self.source.file)  # type: ignore[arg-type]  # NumPy maps an open file too.
        del self.data

    def values(self) -> dict[str, Any]:
        """Returns the metadata. Arrays of strings are lists of bytes, and others are NumPy's."""
        return {name: self._value(field) for name, field in self.fields.items()}

    def stored_values(self) -> dict[str, bytes]:
        fields = [field for name, field in self.fields.items() if not name.startswith("GGUF.")]
        ends = [*(field.offset for field in fields[1:]), self._end_of_keys]
        starts = [field.offset + 8 + field.parts[1].nbytes for field in fields]
        return {
            field.name: self._bytes(start, end - start)
            for field, start, end in zip(fields, starts, ends, strict=False)
        }

    def _value(self, field: ReaderField) -> Any:
        if field.types[0] == GGUFValueType.ARRAY:
            return self._arrays[field.offset + sum(part.nbytes for part in field.parts)]
        if field.types[0] == GGUFValueType.STRING:
            return field.parts[-1].tobytes().decode(errors="replace")
        return field.contents()

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        return np.frombuffer(self._bytes(int(offset), np.dtype(dtype).itemsize * int(count)), dtype)

    def _bytes(self, offset: int, size: int) -> bytes:
        if not 0 <= offset - self._window_start <= len(self._window) - size:
            self._move_window(offset, size)
        start = offset - self._window_start
        return self._window[start : start + size]

    def _move_window(self, offset: int, least: int) -> None:
        left = self.source.size - offset
        if least > left:
            raise CutOffError
        _limited(least, MAX_VALUE_BYTES, "bytes in one value")
        window = bytearray(min(max(least, WINDOW_BYTES), left))
        self.source.read_into([(memoryview(window), offset)])
        self._window = bytes(window)
        self._window_start = offset

    def _build_fields(self, offs: int, count: int) -> int:
        self._end_of_keys = super()._build_fields(
            offs, _limited(count, MAX_ENTRIES, "metadata keys")
        )
        return self._end_of_keys

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        end, fields = super()._build_tensor_info(offs, _limited(count, MAX_ENTRIES, "tensors"))
        for field in fields:
            shape, code = (part.tolist() for part in field.parts[3:5])
            if code[0] not in BLOCKS:
                raise ValueError(f"tensor {field.name!r} has the unknown type {code[0]}")
            if not 0 < len(shape) <= MAX_DIMENSIONS or 0 in shape:
                raise ValueError(f"tensor {field.name!r} has the shape {shape[:8]}")
        return end, fields

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        if len({field.name for field in fields}) < len(fields):
            raise ValueError("two tensors have the same name")
        spans = []
        types = TYPES_BY_CODE
        if self._has_early_q2_0(fields, self.size - int(start_offs)):
            types = types | {BonsaiType.Q2_0: BonsaiType.PQ2_0}
        for field in fields:
            sides, [code], [offset] = (part.tolist() for part in field.parts[3:])
            kind = types[code]
            shape = math.prod(sides[1:]), row_bytes(kind, sides[0])
            rows = FileRows(self.source, int(start_offs) + offset, shape)
            if rows.offset + rows.nbytes > self.size:
                raise CutOffError
            spans.append((rows.offset, rows.offset + rows.nbytes, field.name))
            self.found.append(Tensor(field.name, kind, tuple(reversed(sides)), rows))
        # Tensors that shared their bytes would let a small file fill memory as it is packed.
        for (_, end, first), (start, _, second) in pairwise(sorted(spans)):
            if end > start:
                raise ValueError(f"the tensors {first!r} and {second!r} overlap")

    def _has_early_q2_0(self, fields: list[ReaderField], data_bytes: int) -> bool:
        """The first Bonsai files give PQ2_0 the code that became Q2_0's. Only the room that each
        tensor has in the file tells them apart."""
        offsets = sorted(field.parts[5].item() for field in fields)
        ends = dict(pairwise([*offsets, data_bytes]))
        is_too_small = False
        for field in fields:
            sides, [code], [offset] = (part.tolist() for part in field.parts[3:])
            if code == BonsaiType.Q2_0:
                room = ends[offset] - offset
                early, present = (
                    math.prod(sides) // BLOCKS[kind][0] * BLOCKS[kind][1]
                    for kind in (BonsaiType.PQ2_0, BonsaiType.Q2_0)
                )
                if not 0 <= room - early < int(self.alignment):
                    return False
                is_too_small |= room < present
        return is_too_small

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        start = orig_offs + 12
        if item_type == GGUFValueType.ARRAY:
            raise ValueError("it holds an array of arrays")
        if item_type == GGUFValueType.STRING:
            self._arrays[orig_offs], end = self._strings(start, count)
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[item_type], count)
            self._arrays[orig_offs] = numbers.copy()
            end = start + numbers.nbytes
        return end - orig_offs, [], [], [GGUFValueType.ARRAY, item_type]

    def _strings(self, offset: int, count: int) -> tuple[list[bytes], int]:
        """A vocabulary has up to a million strings, so the loop works in the window itself."""
        read_length = struct.Struct("<Q").unpack_from
        strings: list[bytes] = []
        _limited(count, MAX_STRINGS, "strings in one array")
        while len(strings) < count:
            self._bytes(offset, 8 + read_length(self._bytes(offset, 8))[0])
            window = self._window
            size = len(self._window)
            at = offset - self._window_start
            with suppress(struct.error):  # The window ends within a length.
                for _ in range(count - len(strings)):
                    end = at + 8 + read_length(window, at)[0]
                    if end > size:
                        break
                    strings.append(window[at + 8 : end])
                    at = end
            offset = self._window_start + at
        return strings, offset


class HeaderReader(BulkReader):
    """Reads the start of a file of some size, which is enough to tell its keys and tensors."""

    def __init__(self, start: Path, size: int) -> None:
        super().__init__(start, size)
        self.found = [_AbsentTensor(t.name, t.type, t.shape, _zero_rows(t)) for t in self.found]
        self.source.file.close()  # Windows cannot delete a file that is open.


def read_header(start: Path, size: int, name: str) -> HeaderReader | None:
    """Reads a file that holds the first bytes of another. It returns None if more are needed."""
    with _explained(start, name):
        try:
            return HeaderReader(start, size)
        except CutOffError:
            if start.stat().st_size >= size:
                raise
            return None


def _limited(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it claims {count} {what}, and the limit is {limit}")
    return int(count)


def _read(path: Path) -> BulkReader:
    with _explained(path, str(path)):
        return BulkReader(path)


@contextmanager
def _explained(path: Path, name: str) -> Iterator[None]:
    """Checks how a file starts, and turns a failure to read it into one line."""
    try:
        check_regular(path)
        with path.open("rb") as file:
            _check_start(name, file.read(64))
        yield
    except OSError as error:
        raise JModelsError(f"cannot read {name}: {error.strerror}") from None
    except CutOffError:
        raise JModelsError(
            f"{name} is cut off: it ends after {path.stat().st_size} bytes; download it again"
        ) from None
    except (ValueError, KeyError) as error:
        raise JModelsError(f"{name} is not a GGUF file that jmodels can read: {error}") from None


def _check_start(path: str, start: bytes) -> None:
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
