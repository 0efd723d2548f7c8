"""A model's packed weights in a file of the cache folder, which loads map instead of packing.

    header     64 KiB of JSON: the version, the source's path, a hash of the layout, a checksum
    matrices   first those that every token reads, and then the experts

The checksum covers the matrices, and the source's bytes that they came from. Reading both at each
start would defeat the purpose. So a stamp beside the file holds the size, inode and times that both
had when they last matched, and a sample of the source. Every write changes the stamp, and they are
read only if it differs.
"""

import hashlib
import json
import os
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from jmodels_cli.engine.native import Bytes
from jmodels_cli.engine.weights import Piece, Weights, in_background
from jmodels_cli.errors import JModelsError, mebibytes
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.reporting import log
from jmodels_cli.store.cache_folder import (
    PACKED_HEADER_BYTES,
    packed_files,
    packed_folder,
    packed_header,
    packed_stem,
    stamp_of,
)
from jmodels_cli.system import files, permissions

# Raise it with any change to the bytes that a policy packs, or to the pieces that the checksum adds
# up. NUMERICS_VERSION is no part of the key, since most changes to the logits leave these alone.
VERSION = 1
MOST_THREADS = 8  # They saturate a disk, and each holds a piece in memory.


class PackedFile:
    """Where a model's packed weights are or would be. An adapter's are never among them."""

    def __init__(self, source: GGUFFile, weights: Weights, threads: int) -> None:
        own = (m for m, at in weights.placements.items() if at.tensor.name in source.tensors)
        self.layout = weights.subset(sorted(own, key=lambda matrix: matrix.stack > 1))
        self.dense = weights.subset(m for m in self.layout.placements if m.stack == 1)
        self.size = PACKED_HEADER_BYTES + self.layout.size
        policy = weights.numerics.policy.replace("precise", "packed")  # They hold weights alike.
        stem = packed_stem(source.paths[0])
        name = "-".join(filter(None, [stem, policy, source.overrides.digest]))
        self.path = packed_folder() / f"{name}.weights"
        self._source = source
        self._threads = min(threads, MOST_THREADS)

    def open(self, trusts_stamp: bool = True) -> "OpenFile | None":
        """Returns the file if it is sound. One that is not is deleted, with a notice."""
        for path in packed_files(self._source.paths[0]):  # The source may have become private.
            permissions.narrow(path, self._source.paths)
        try:
            files.check_regular(self.path)
            opened = OpenFile(self.path)
            if self._matches(opened.file, trusts_stamp):
                return opened
            opened.file.close()
        except (OSError, JModelsError):  # There is none, or the system cannot give it just now.
            return None
        log.warning(
            "the packed weights of %s are damaged or out of date, and are not used; "
            "`jmodels pack` makes them anew",
            self._source.path.name,
        )
        with suppress(OSError):
            self.path.unlink()
            stamp_of(self.path).unlink()
        return None

    def check_space(self, spare: int = 0) -> None:
        files.remove_partial_files(self.path.parent)
        if (needed := self.size + spare) > (free := files.free_space(self.path.parent)[1]):
            raise JModelsError(
                f"packing the model needs {mebibytes(needed)} of disk space, "
                f"and {self.path.parent} has {mebibytes(free)}"
            )

    def write(self) -> "OpenFile":
        """Of several processes that want the same file, one writes it and the others wait."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        samples = self._samples()
        with self.path.with_suffix(".lock").open("ab") as turn:
            with suppress(OSError):  # Some file systems have no locks.
                files.lock(turn, wait=True)
            if opened := self.open():
                return opened
            with (
                files.replacing(self.path, sources=self._source.paths) as temporary,
                temporary.open("r+b") as file,
            ):
                checksum = self._checksum("packing", partial(_pack_into, file))
                path = self._source.paths[0]
                header = self._key() | {"source": str(path.parent.resolve() / path.name)}
                text = json.dumps(header | {"checksum": checksum}).ljust(PACKED_HEADER_BYTES)
                files.write_at(file, memoryview(text.encode()), 0)
                file.truncate(self.size)
            opened = OpenFile(self.path)
            self._write_stamp(self._stamp(opened.file, samples))
        return opened

    def _matches(self, file: IO[bytes], trusts_stamp: bool) -> bool:
        stamp = self._stamp(file, self._samples())
        header = packed_header(file)
        if os.fstat(file.fileno()).st_size != self.size or header | self._key() != header:
            return False
        with suppress(OSError):
            if trusts_stamp and stamp_of(self.path).read_bytes() == stamp:
                return True
        if header.get("checksum") != self._checksum("checking", partial(_read_from, file)):
            return False
        self._write_stamp(stamp)
        return True

    def _key(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for matrix, at in self.layout.placements.items():
            rows = (
                np.array(at.rows, "<i8").tobytes() if isinstance(at.rows, np.ndarray) else at.rows
            )
            shape = matrix.rows, matrix.columns, matrix.stack, matrix.size, matrix.per_channel
            types = at.tensor.type.name, matrix.format.name
            digest.update(ascii((at.tensor.name, types, shape, rows)).encode())
        return {"version": VERSION, "layout": digest.hexdigest()}

    def _checksum(self, label: str, bytes_of: Callable[[Piece], list[Bytes]]) -> int:
        """Adds up a CRC for each piece, so that they may come in any order."""
        sums: list[int] = []

        def add(piece: Piece) -> int:
            crc = zlib.crc32(piece.source.tensor.rows[piece.run].data, piece.spans()[0][0])
            for part in bytes_of(piece):
                crc = zlib.crc32(part.data, crc)
            sums.append(crc)
            return piece.alone.size

        tasks = (partial(add, piece) for piece in self.layout.pieces())
        with in_background(label, self.layout.size, tasks, self._threads):
            pass
        return sum(sums)

    def _samples(self) -> list[tuple[int, ...]]:
        return list(map(files.file_stamp, self._source.paths))

    def _stamp(self, file: IO[bytes], samples: list[tuple[int, ...]]) -> bytes:
        """It leaves out the devices, whose numbers can change when the machine restarts."""
        identities = [*self._source.identity, files.identity_of(file)]
        return json.dumps([identity[1:] for identity in identities] + samples).encode()

    def _write_stamp(self, stamp: bytes) -> None:
        with suppress(OSError):  # One that is missing or torn costs only time.
            stamp_of(self.path).write_bytes(stamp)


class OpenFile:
    """A packed file that stays open for as long as anything uses it."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        weakref.finalize(self, self.file.close)
        self._state = self._size_and_time()

    def check(self) -> None:
        """Reading a mapping past the end of its file would kill the process. Deleting or replacing
        the file does no harm, and changes neither figure."""
        if self._size_and_time() != self._state:
            raise JModelsError(
                "the model's packed weights were changed while in use; load it again"
            )

    def _size_and_time(self) -> tuple[int, int]:
        about = os.fstat(self.file.fileno())
        return about.st_size, about.st_mtime_ns


def _pack_into(file: IO[bytes], piece: Piece) -> list[Bytes]:
    """It writes through no mapping, where a full disk would kill the process."""
    memory = np.zeros(piece.alone.size, np.uint8)
    piece.pack(memory, is_alone=True)
    parts = np.split(memory, [piece.spans()[0][1]])
    for part, (offset, _) in zip(parts, piece.spans(), strict=False):
        files.write_at(file, part.data, PACKED_HEADER_BYTES + offset)
    return parts


def _read_from(file: IO[bytes], piece: Piece) -> list[Bytes]:
    parts = [np.zeros(size, np.uint8) for _, size in piece.spans()]
    for part, (offset, _) in zip(parts, piece.spans(), strict=True):
        files.read_at(file, part.data, PACKED_HEADER_BYTES + offset)
    return parts
