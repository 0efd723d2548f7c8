"""A model's file while it is in use, which another program may overwrite at any time."""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.errors import JModelsError
from jmodels_cli.system.files import identity_of, read_at

SAMPLES = 64
SAMPLE_BYTES = 512


class SourceFile:
    """Gives the bytes that the file had when it was opened, or an error. It reads and never maps,
    since touching a mapping of a file that has been cut short kills the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path.open("rb")
        weakref.finalize(self, self.file.close)
        self.identity = identity_of(self.file)
        about = os.fstat(self.file.fileno())
        self.size = about.st_size
        self._modified = about.st_mtime_ns
        self._last_seen = self.identity
        self._sample = self._read_sample()

    def read_into(self, parts: list[tuple[memoryview, int]]) -> None:
        """Fills each memory from its offset in the file."""
        try:
            is_whole = all(self._fill(memory, offset) for memory, offset in parts)
            self.check()
        except OSError as error:
            raise JModelsError(f"cannot read {self.path.name}: {error.strerror}") from None
        if not is_whole:
            raise self._changed()

    def check(self) -> None:
        """Renaming, deleting and chmod do no harm, and change only the ctime. So does a write whose
        mtime is put back, which a sample of the content tells from them."""
        identity = identity_of(self.file)
        if identity != self._last_seen:
            about = os.fstat(self.file.fileno())
            is_alike = about.st_size == self.size and about.st_mtime_ns == self._modified
            if not is_alike or self._read_sample() != self._sample:
                raise self._changed()
            self._last_seen = identity

    def _fill(self, memory: memoryview, offset: int) -> bool:
        while memory and (count := read_at(self.file, memory, offset)):
            memory = memory[count:]
            offset += count
        return not memory

    def _read_sample(self) -> bytearray:
        sample = bytearray(SAMPLES * SAMPLE_BYTES)
        for index in range(SAMPLES):
            memory = memoryview(sample)[index * SAMPLE_BYTES :][:SAMPLE_BYTES]
            self._fill(memory, self.size * index // SAMPLES)
        return sample

    def _changed(self) -> JModelsError:
        # A server's clients see this, so it does not give the folder.
        return JModelsError(f"{self.path.name} was changed while in use; load the model again")


@dataclass(frozen=True)
class FileRows:
    """A matrix of bytes in a file. Indexing reads rows, as it would pick them from an array."""

    source: SourceFile
    offset: int
    shape: tuple[int, int]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1]

    def __getitem__(self, picked: slice | NDArray[np.intp]) -> NDArray[np.uint8]:
        """Takes a run of rows, or their indices."""
        count, size = self.shape
        if isinstance(picked, slice):
            run = range(count)[picked]
            assert run.step == 1
            rows = np.empty((len(run), size), np.uint8)
            parts = [(rows.reshape(-1).data, self.offset + run.start * size)]
        else:
            rows = np.empty((len(picked), size), np.uint8)
            starts = (self.offset + index * size for index in picked.tolist())
            parts = [(row.data, start) for row, start in zip(rows, starts, strict=True)]
        self.source.read_into(parts)
        return rows
