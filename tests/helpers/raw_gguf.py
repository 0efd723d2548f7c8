"""A GGUF file as plain data, and a writer that will write any lie."""

import struct
from dataclasses import dataclass

import numpy as np
from gguf import GGUFReader, GGUFValueType

KINDS = {np.dtype(dtype): kind for kind, dtype in GGUFReader.gguf_scalar_to_np.items()}


@dataclass
class RawGGUF:
    keys: dict  # each a string, a list of strings, or a NumPy scalar or array
    tensors: dict  # each a list of the shape from its innermost side, the type and the offset
    data: bytes

    @staticmethod
    def read(path):
        reader, keys = GGUFReader(path), {}
        for name, field in list(reader.fields.items())[3:]:
            dtype = reader.gguf_scalar_to_np.get(field.types[-1])
            keys[name] = np.array(field.contents(), dtype)[()] if dtype else field.contents()
        tensors = {
            t.name: [t.shape.tolist(), int(t.tensor_type), t.data_offset - int(reader.data_offset)]
            for t in reader.tensors
        }
        return RawGGUF(keys, tensors, reader.data[reader.data_offset :].tobytes())

    def header(self):
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.tensors), len(self.keys))]
        parts += [_string(name) + _value(value) for name, value in self.keys.items()]
        for name, (shape, kind, offset) in self.tensors.items():
            sizes = (size % (1 << 64) for size in shape)
            entry = len(shape), *sizes, kind % (1 << 32), offset % (1 << 64)
            parts += [_string(name), struct.pack(f"<I{len(shape)}QIQ", *entry)]
        header = b"".join(parts)
        return header + bytes(-len(header) % 32)

    def write(self, path):
        path.write_bytes(self.header() + self.data)
        return path


def _string(text):
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _string(value)
    if isinstance(value, list):
        head = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, len(value))
        return head + b"".join(map(_string, value))
    if value.ndim:
        head = struct.pack("<IIQ", GGUFValueType.ARRAY, KINDS[value.dtype], len(value))
        return head + value.tobytes()
    return struct.pack("<I", KINDS[value.dtype]) + value.tobytes()
