"""The gguf package's reader, made quick on long arrays and wary of what a file claims."""

import math
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

MAX_ENTRIES = 1 << 16
MAX_STRINGS = 1 << 23
MAX_DIMENSIONS = 4


class CutOffError(Exception):
    """The file ends before something that it describes."""


class BulkReader(GGUFReader):
    """Reads each array in one go. The stock reader makes NumPy views for every element."""

    def __init__(self, path: Path) -> None:
        self._arrays: dict[int, Any] = {}
        super().__init__(path)
        # Tensors that shared their bytes would let a small file fill memory as it is packed.
        for first, second in pairwise(sorted(self.tensors, key=lambda t: t.data_offset)):
            if first.data_offset + first.n_bytes > second.data_offset:
                raise ValueError(f"the tensors {first.name!r} and {second.name!r} overlap")

    def values(self) -> dict[str, Any]:
        """The metadata. An array of strings is a list of bytes, and any other is a NumPy array."""
        return {name: self._value(field) for name, field in self.fields.items()}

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
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise CutOffError
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _limited(count, MAX_ENTRIES, "metadata keys"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        end, fields = super()._build_tensor_info(offs, _limited(count, MAX_ENTRIES, "tensors"))
        for field in fields:
            shape, code, offset = (part.tolist() for part in field.parts[3:])
            if code[0] not in GGML_QUANT_SIZES:
                raise ValueError(f"tensor {field.name!r} has the unknown type {code[0]}")
            if not 0 < len(shape) <= MAX_DIMENSIONS or 0 in shape:
                raise ValueError(f"tensor {field.name!r} has the shape {shape[:8]}")
            # The stock reader does this arithmetic in 64 bits, where it could wrap around.
            columns, size = GGML_QUANT_SIZES[GGMLQuantizationType(code[0])]
            if offset[0] + math.prod(shape) // columns * size > len(self.data):
                raise CutOffError
        return end, fields

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if item_type == GGUFValueType.ARRAY:
            raise ValueError("it holds an array of arrays")
        if item_type == GGUFValueType.STRING:
            self._arrays[orig_offs], end = self._strings(start, count)
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[item_type], count)
            self._arrays[orig_offs], end = numbers.copy(), start + numbers.nbytes
        return end - orig_offs, [], [], [GGUFValueType.ARRAY, item_type]

    def _strings(self, offset: int, count: int) -> tuple[list[bytes], int]:
        mapping: Any = self.data.base
        read_length, size = struct.Struct("<Q").unpack_from, len(mapping)
        strings = []
        try:
            for _ in range(_limited(count, MAX_STRINGS, "strings in one array")):
                start = offset + 8
                offset = start + read_length(mapping, offset)[0]
                if offset > size:
                    raise CutOffError
                strings.append(mapping[start:offset])
        except struct.error:
            raise CutOffError from None
        return strings, offset


def _limited(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it claims {count} {what}, and the limit is {limit}")
    return int(count)
