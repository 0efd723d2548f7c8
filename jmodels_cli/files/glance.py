"""What the start of a GGUF file says of it. Reading a whole header takes tens of milliseconds,
which is too long for a list of hundreds of files."""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFValueType, LlamaFileType

START_BYTES = 1 << 14  # Converters write the keys that are wanted before the vocabulary.
# These are struct's codes, by GGUF's numbers for the types.
_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class Glance:
    """Any of these may be missing."""

    architecture: str = ""
    size_label: str = ""  # Such as 1.7B.
    file_type: str = ""  # Such as Q4_K_M.
    context_length: int | None = None
    generates: bool = True


def glance(path: Path) -> Glance | None:
    """Returns None for a file that is no model: a projector, an adapter, or no GGUF at all."""
    try:
        with path.open("rb") as file:
            start = io.BytesIO(file.read(START_BYTES))
    except OSError:
        return None
    if start.read(4) != b"GGUF":
        return None
    keys: dict[object, Any] = {}
    with suppress(struct.error, KeyError, RecursionError):
        *_, count = _unpack(start, "IQQ")
        for _ in range(count):
            name = _value(start, GGUFValueType.STRING)
            keys[name] = _value(start, *_unpack(start, "I"))
    architecture = str(keys.get("general.architecture", ""))
    if architecture == "clip" or keys.get("general.type") in ("adapter", "imatrix", "mmproj"):
        return None
    context = keys.get(f"{architecture}.context_length")
    return Glance(
        architecture,
        str(keys.get("general.size_label", "")),
        type_name(keys.get("general.file_type")),
        context if isinstance(context, int) else None,
        not keys.get(f"{architecture}.pooling_type") and "bert" not in architecture,
    )


def type_name(file_type: object) -> str:
    """Names the value of `general.file_type`."""
    return next((kind.name.partition("_")[2] for kind in LlamaFileType if kind == file_type), "")


def _unpack(stream: io.BytesIO, codes: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{codes}", stream.read(struct.calcsize(f"<{codes}")))


def _value(stream: io.BytesIO, kind: int) -> object:
    """Skips an array, and gives up at one that cannot end within the start."""
    if kind == GGUFValueType.STRING:
        [size] = _unpack(stream, "Q")
        return _unpack(stream, f"{min(size, START_BYTES)}s")[0].decode(errors="replace")
    if kind != GGUFValueType.ARRAY:
        return _unpack(stream, _CODES[kind])[0]
    item_kind, count = _unpack(stream, "IQ")
    if count > 256:
        raise KeyError
    for _ in range(count):
        _value(stream, item_kind)
    return None
