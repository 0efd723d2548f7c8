"""A model's file while it is in use, which another program may overwrite at any time."""

import os
import weakref
from pathlib import Path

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
