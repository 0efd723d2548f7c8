"""The cache folder, file locks, and writes that never leave a file half written."""

import fcntl
import hashlib
import mmap
import os
import re
import shutil
import stat
import sys
import termios
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from jmodels_cli.errors import JModelsError, OutOfMemoryError

DEFAULT_PROMPT_CACHE_MIB = 2048
_PARTIAL = ".jmodels-{}.partial"


def cache_folder() -> Path:
    """Returns the same folder on every system, so macOS too has it under ~/.cache."""
    if folder := os.environ.get("JMODELS_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jmodels"


def converted_folder() -> Path:
    return cache_folder() / "models"


def packed_folder() -> Path:
    return cache_folder() / "packed"


def packed_stem(source: Path) -> str:
    """Returns the start of the name of each packed file that was made from this model."""
    return hashlib.sha256(os.fsencode(os.path.realpath(source))).hexdigest()[:32]


def packed_files(source: Path | None = None) -> list[Path]:
    stem = packed_stem(source) if source else "[0-9a-f]{32}"
    return own_files(packed_folder(), rf"{stem}-[a-z-]+\.weights")


def partial_files(folder: Path) -> list[Path]:
    return own_files(folder, r"\.jmodels-[0-9a-f]{32}\.partial")


def prompt_cache_folder() -> Path:
    return cache_folder() / "prompts"


def prompt_cache_entries() -> list[Path]:
    return own_files(prompt_cache_folder(), r"[0-9a-f]{32}-[0-9a-f]{32}\.zip")


def own_files(folder: Path, pattern: str) -> list[Path]:
    """Returns the files whose names jmodels made up. The cache may be in a folder of the user's,
    so nothing else there may be counted or deleted."""
    paths = (path for path in folder.glob("*") if re.fullmatch(pattern, path.name))
    return sorted(path for path in paths if path.is_file() and not path.is_symlink())


def prompt_cache_limit() -> int:
    """Returns the most bytes that the prompt cache may take on disk."""
    mebibytes = os.environ.get("JMODELS_PROMPT_CACHE_MIB") or str(DEFAULT_PROMPT_CACHE_MIB)
    if not mebibytes.isdecimal():
        raise JModelsError(f"JMODELS_PROMPT_CACHE_MIB must be a whole number, not {mebibytes!r}")
    return int(mebibytes) << 20


def free_space(folder: Path) -> tuple[int, int]:
    """Returns a number for the disk that a folder is or would be on, and its free bytes."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return existing.stat().st_dev, shutil.disk_usage(existing).free


def check_regular(path: Path) -> None:
    """Refuses a folder, a pipe or a device, to which a stranger's folder may hold a link."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise JModelsError(f"{path} is not a regular file")


def drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """Takes part of a mapped file out of this process's memory. It can still be read again."""
    offset_in_page = start % mmap.PAGESIZE
    mapping.madvise(mmap.MADV_DONTNEED, start - offset_in_page, offset_in_page + size)


def map_file(file: IO[bytes], hot_bytes: int) -> memoryview:
    """Maps a whole file, read-only. Its first `hot_bytes` go on huge pages if they can."""
    try:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise OutOfMemoryError(f"cannot map {file.name}: {error.strerror}") from None
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, hot_bytes)
    return memoryview(mapping)


def read_at(file: IO[bytes], memory: memoryview, offset: int) -> int:
    """Fills memory from a file that several threads share, and returns the bytes that were read."""
    return os.preadv(file.fileno(), [memory], offset)


def write_at(file: IO[bytes], content: memoryview, offset: int) -> None:
    """Writes to a file that several threads share."""
    while content:
        count = os.pwrite(file.fileno(), content, offset)
        content, offset = content[count:], offset + count


def lock(file: IO[Any], wait: bool) -> bool:
    """Takes an exclusive lock on an open file, which lasts until the file is closed. Without
    `wait`, it returns False if somebody else holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def stdin_has_unread_bytes() -> bool:
    """Says whether a pipe or a file on stdin holds bytes now. It neither waits nor takes any."""
    with suppress(OSError):  # /dev/null and a closed stdin refuse the question.
        unread = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
        return not os.isatty(0) and int.from_bytes(unread, sys.byteorder, signed=True) > 0
    return False


@contextmanager
def replacing(path: Path, mode: int = 0o666, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` if all goes well. Unless it is
    `durable`, a power cut may leave it damaged."""
    temporary = path.parent / _PARTIAL.format(uuid.uuid4().hex)
    try:
        if path.exists():
            check_regular(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_files(path.parent)
        try:
            temporary.touch(mode)
            with temporary.open("r+b") as held:
                with suppress(OSError):  # Some file systems have no locks.
                    lock(held, wait=True)
                yield temporary
                if durable:
                    os.fsync(held.fileno())
                temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise JModelsError(f"cannot write {path}: {error.strerror or error}") from None


def remove_partial_files(folder: Path) -> None:
    """Removes the partial files that killed writers left. A live writer takes its lock before it
    writes a byte."""
    for path in partial_files(folder):
        with suppress(OSError):
            if path.stat().st_size:
                with path.open("r+b") as file:
                    if lock(file, wait=False):
                        path.unlink()
