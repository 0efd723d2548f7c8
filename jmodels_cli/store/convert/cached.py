"""Finds a folder's conversion in the cache, makes it if the folder is new or changed, and deletes
those that the change has made stale."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from jmodels_cli.files.parts import COMPANION_FILES, PROMPTS_FILE, weight_files
from jmodels_cli.reporting import progress
from jmodels_cli.store.conversions import (
    Conversion,
    conversion_path,
    remove_conversion,
    stored_conversions,
)
from jmodels_cli.store.convert import convert, convert_header, reading_json, source_files
from jmodels_cli.store.convert.vocabulary import overrides
from jmodels_cli.system import permissions
from jmodels_cli.system.files import file_stamp

# Raise it when any source would get other keys or types. A conversion by another version is kept if
# this one would write the same header.
CONVERTER_VERSION = 2


def converted(folder: Path, type_name: str, name: str) -> Path:
    source = SourceFolder(folder, name)
    known = source.conversions()
    current = [conversion for conversion in known if source.has_made(conversion)]
    chosen = next((each for each in current if each.type_name == type_name), None)
    if chosen is None:
        chosen = source.convert(type_name)
        current.append(chosen)
    for stale in {each.path for each in known} - {each.path for each in current}:
        with suppress(OSError):  # Windows keeps one that is in use, until a later call.
            remove_conversion(stale)
    for conversion in current:
        permissions.narrow(conversion.path, source.files)
        source.record(conversion)
    return chosen.path


class SourceFolder:
    """A safetensors model as it is at this moment. Reading all its files at each start would be
    slow, so they are compared by their checksum only when their stamp differs."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        # A hub name is one model, whichever revision's folder it leads to.
        self._own_folder = "" if "/" in name else str(folder.resolve())
        self.files = source_files(folder)
        self._stamp = self._take_stamp()

    def conversions(self) -> list[Conversion]:
        """Returns those that are known to be of this model, as it is or as it was."""
        found = []
        for conversion in stored_conversions():
            if not (conversion.folder or conversion.stamp) and self._is_named_after(conversion):
                found.append(self._adopted(conversion))
            elif (conversion.name, conversion.folder) == (self._name, self._own_folder):
                found.append(conversion)
        return found

    def has_made(self, conversion: Conversion) -> bool:
        is_of_source = conversion.stamp == self._stamp or (
            bool(conversion.checksum) and conversion.checksum == self._checksum
        )
        is_todays = conversion.converter == CONVERTER_VERSION
        return is_of_source and (is_todays or self._has_todays_header(conversion))

    def _has_todays_header(self, conversion: Conversion) -> bool:
        with TemporaryDirectory(prefix="jmodels-") as folder:
            start = Path(folder) / "start"
            convert_header(self._folder, start, conversion.type_name, self._name, {})
            header = start.read_bytes()
        with conversion.path.open("rb") as file:
            return file.read(len(header)) == header

    def convert(self, type_name: str) -> Conversion:
        path = conversion_path(self._name, self._digest, type_name)
        convert(self._folder, path, type_name, self._name)
        return Conversion(path, self._name, self._digest, type_name, self._own_folder, self._stamp)

    def record(self, conversion: Conversion) -> None:
        """The checksum comes second, so that the rest is saved if the user stops it."""
        stamped = replace(conversion, stamp=self._stamp, converter=CONVERTER_VERSION)
        if stamped.checksum and stamped == conversion:
            return
        if stamped.save_record() and not stamped.checksum:
            replace(stamped, checksum=self._checksum).save_record()

    @property
    def _digest(self) -> str:
        return _digest_of((self._own_folder, self._stamp))

    def _take_stamp(self) -> str:
        stamps = list(map(file_stamp, self.files))
        return _digest_of((self._file_names(), stamps))

    def _file_names(self) -> list[str]:
        return [path.relative_to(self._folder).as_posix() for path in self.files]

    @cached_property
    def _checksum(self) -> str:
        """It is empty if the files have changed since their stamp was taken."""
        sums = _sizes_and_crcs(self.files)
        if self._take_stamp() != self._stamp:
            return ""
        return _digest_of((self._file_names(), sums))

    # ---- Conversions that have no record ----

    def _is_named_after(self, conversion: Conversion) -> bool:
        """The digest in a file's name is the only proof of where such a conversion came from."""
        if conversion.path != conversion_path(self._name, conversion.digest, conversion.type_name):
            return False
        return conversion.digest in (self._digest, *self._released_digests)

    def _adopted(self, conversion: Conversion) -> Conversion:
        """A released digest misses a write that kept the size and mtime. So its conversion holds
        only if nothing in the folder has changed since it was written."""
        changed = max(path.stat().st_ctime_ns for path in (self._folder, *self.files))
        is_newer = conversion.path.stat().st_mtime_ns >= changed
        is_released = conversion.digest == self._released_digests[0] and is_newer
        stamp = self._stamp if conversion.digest == self._digest or is_released else ""
        return replace(conversion, name=self._name, folder=self._own_folder, stamp=stamp)

    @cached_property
    def _released_digests(self) -> tuple[str, str]:
        """Returns the digests by which releases without records named this folder's conversions:
        the one of a file that has the folder's overrides, and of one that lacks them."""
        names = *COMPANION_FILES, *weight_files(self._folder)
        paths = [self._folder / name for name in names if name != PROMPTS_FILE]
        stamps = [
            (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
            for path in filter(os.path.exists, paths)
        ]
        with reading_json(self._folder):
            settings = overrides(self._folder).items()
        return _digest_of((1, stamps, *settings)), _digest_of((1, stamps))


def _digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _sizes_and_crcs(paths: Sequence[Path]) -> list[tuple[int, int]]:
    sums = []
    with progress("checking", sum(path.stat().st_size for path in paths), "B") as advance:
        for path in paths:
            crc = 0
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    crc = zlib.crc32(block, crc)
                    advance(len(block))
                sums.append((file.tell(), crc))
    return sums
