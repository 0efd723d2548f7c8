"""Mapped files, file locks, and writes that never leave a file half written."""

import mmap
import os
import re
import shutil
import stat
import sys
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal

from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.reporting import log
from jmodels_cli.system import permissions

if sys.platform == "win32":
    from jmodels_cli.system import windows
else:
    import fcntl

REPLACES_OPEN_FILES = sys.platform != "win32"
_SAMPLES = 16
_SAMPLE_BYTES = 4096
_PARTIAL = ".jmodels-{}.partial"


def partial_files(folder: Path) -> list[Path]:
    return own_files(folder, r"\.jmodels-[0-9a-f]{32}\.partial")


def own_files(folder: Path, pattern: str) -> list[Path]:
    """Returns the files whose names jmodels made up. The cache may be in a folder of the user's,
    so nothing else there may be counted or deleted."""
    paths = (path for path in folder.glob("*") if re.fullmatch(pattern, path.name))
    return sorted(path for path in paths if path.is_file() and not path.is_symlink())


def free_space(folder: Path) -> tuple[int, int]:
    """Returns a number for the disk that a folder is or would be on, and its free bytes."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return existing.stat().st_dev, shutil.disk_usage(existing).free


def check_regular(path: Path) -> None:
    """Refuses a folder, a pipe or a device, to which a stranger's folder may hold a link."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise JModelsError(f"{path} is not a regular file")


def identity_of(file: IO[bytes]) -> tuple[int, ...]:
    """Hashing the weights would take longer than loading them, and every write changes ctime."""
    about = os.fstat(file.fileno())
    changed = about.st_ctime_ns
    if sys.platform == "win32":
        changed = windows.change_time(file)
    return about.st_dev, about.st_ino, about.st_size, about.st_mtime_ns, changed


def file_stamp(path: Path) -> tuple[int, ...]:
    """Returns what changes with a write to a file, and not with a restart, as its device's number
    may. FAT and some network file systems keep no ctime, so a few pages are read too."""
    try:
        check_regular(path)
        with path.open("rb") as file:
            identity = identity_of(file)
            last = max(0, os.fstat(file.fileno()).st_size - _SAMPLE_BYTES)
            crc = 0
            for number in range(_SAMPLES):
                file.seek(last * number // (_SAMPLES - 1))
                crc = zlib.crc32(file.read(_SAMPLE_BYTES), crc)
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    return *identity[1:], crc


def map_file(file: IO[bytes], hot_bytes: int) -> memoryview:
    """Maps a whole file, read-only. Its first `hot_bytes` go on huge pages if they can."""
    try:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise OutOfMemoryError(f"cannot map {file.name}: {error.strerror}") from None
    if sys.platform == "linux":
        with suppress(OSError):  # A kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE, 0, hot_bytes)
    return memoryview(mapping)


def read_at(file: IO[bytes], memory: memoryview, offset: int) -> int:
    """Fills memory from a file that several threads share, and returns the bytes that were read."""
    if sys.platform == "win32":
        return windows.read_at(file, memory, offset)
    return os.preadv(file.fileno(), [memory], offset)


def write_at(file: IO[bytes], content: memoryview, offset: int) -> None:
    """Writes to a file that several threads share."""
    if sys.platform == "win32":
        return windows.write_at(file, content, offset)
    while content:
        count = os.pwrite(file.fileno(), content, offset)
        content = content[count:]
        offset += count


def open_renamable(path: Path, mode: Literal["r+b", "a+b"]) -> BinaryIO:
    """Opens a file that may be renamed or deleted while it is open, and so while it is locked."""
    if sys.platform == "win32":
        return open(path, mode, opener=windows.open_renamable)
    return path.open(mode)


def lock(file: IO[Any], wait: bool) -> bool:
    """Takes an exclusive lock on an open file, which lasts until the file is closed. Without
    `wait`, it returns False if somebody else holds the lock."""
    if sys.platform == "win32":
        return windows.lock(file, wait)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


@contextmanager
def replacing(
    path: Path,
    mode: int = 0o666,
    durable: bool = True,
    *,
    sources: Sequence[Path] = (),
    overwrite: bool = True,
) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` if all goes well. Unless it is
    `durable`, a power cut may leave it damaged.

    A symbolic link stays, and its target is replaced. A file that was there keeps its permissions,
    and a new one gets `mode`. If it is made from `sources`, it is no more public than they are, and
    never takes the place of one.
    """
    try:
        originals = [source.stat() for source in sources]
        exists = check_writable(path, originals, overwrite)
        target = _link_target(path)
        if not path.is_symlink():  # A link's missing folder may be a disk that is not mounted.
            target.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_files(target.parent)
        readers = permissions.Readers.of(sources, target)
        for original in originals:
            mode &= original.st_mode | 0o600
        temporary = target.parent / _PARTIAL.format(uuid.uuid4().hex)
        try:
            if exists:
                permissions.create_for(temporary, target)
            else:
                permissions.create(temporary, mode, readers)
            with open_renamable(temporary, "r+b") as held:
                with suppress(OSError):  # Some file systems have no locks.
                    lock(held, wait=True)
                yield temporary
                if durable:
                    os.fsync(held.fileno())
                # The file may have come or changed during a long write.
                if check_writable(target, originals, overwrite):
                    permissions.inherit(held.fileno(), target, readers)
                    _mention_hard_links(target)
                elif not overwrite:
                    target.touch(0o600, exist_ok=False)  # Of two writers, only one gets the name.
                temporary.replace(target)
        finally:
            with suppress(OSError):  # Windows keeps a file that a traceback still maps.
                temporary.unlink()
    except OSError as error:
        raise JModelsError(f"cannot write {path}: {error.strerror or error}") from None


def check_writable(
    path: Path, sources: Sequence[os.stat_result] = (), overwrite: bool = True
) -> bool:
    """Refuses a file that must not be replaced, and says whether there is one."""
    try:
        about = path.stat()
    except FileNotFoundError:
        return False
    check_regular(path)
    if any(os.path.samestat(about, source) for source in sources):
        raise JModelsError(f"{path} is the source itself, or a part of it; choose another name")
    if not overwrite:
        raise JModelsError(f"{path} exists; choose another name, or give --force to replace it")
    if not os.access(path, os.W_OK):
        raise JModelsError(f"cannot write {path}: it is read-only")
    return True


def _link_target(path: Path) -> Path:
    """Follows links, but not one such as /dev/stdout. A rename would take the file away from under
    that stream, with all that it held."""
    target = path
    while (folder := Path(os.path.realpath(target.parent))) != Path("/dev/fd").resolve():
        if not target.is_symlink():
            return folder / target.name
        target = folder / target.readlink()
    raise JModelsError(f"{path} is not a regular file")


def _mention_hard_links(path: Path) -> None:
    """Only a write in place could reach a file's other names. That would tear it after a crash, and
    change the backups that are made of hard links."""
    if path.stat().st_nlink > 1:
        log.warning("%s has other hard links, which keep the old contents", path)


def remove_partial_files(folder: Path) -> None:
    """Removes the partial files that killed writers left. A live writer takes its lock before it
    writes a byte."""
    for path in partial_files(folder):
        with suppress(OSError):
            if path.stat().st_size:
                with open_renamable(path, "r+b") as file:
                    if lock(file, wait=False):
                        path.unlink()
