"""The prompt cache on disk, which processes share.

An entry is a zip archive, whose checksums cover every member, with one prompt's snapshots:

    key             the model, the policy and the numerics that it holds for
    tokens          little-endian int32
    lengths         of the snapshots, likewise
    page-P-T        page P of page table T, as the kernels lay it out
    state-LENGTH    the recurrent state of one snapshot

Nothing here is an error. Whatever cannot be read or written is computed instead.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from jmodels_cli import __version__
from jmodels_cli.engine.kv_cache import CacheLayout, Sequence
from jmodels_cli.errors import JModelsError
from jmodels_cli.generation.prefix_cache import Found, Tokens, shared_length
from jmodels_cli.system.files import (
    prompt_cache_entries,
    prompt_cache_folder,
    prompt_cache_limit,
    replacing,
)

# Raise it with any change to a logit's bits, or to the layout of an entry, a page or a state.
NUMERICS_VERSION = 1
LEAST_FRESH_TOKENS = 256
MOST_SNAPSHOTS = 16

# zipfile raises all of these on one wrong byte or another.
_DAMAGE = BadZipFile, EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError


@dataclass(frozen=True)
class _Match:
    path: Path
    shared: int
    length: int  # of the snapshot to read
    reach: int  # how much of that is of use


class DiskCache:
    keeps_replies = False

    def __init__(self, layout: CacheLayout, identity: object) -> None:
        """`identity` stands for everything else that the logits depend on."""
        self._layout = layout
        self._folder, self._limit = prompt_cache_folder(), prompt_cache_limit()
        key = ascii((NUMERICS_VERSION, __version__, identity))
        self._key = hashlib.sha256(key.encode()).hexdigest()[:32]

    def find(self, prompt: Tokens) -> Found:
        matches = list(self._matches(prompt[:-1])) if len(prompt) >= LEAST_FRESH_TOKENS else []
        shared = max((match.shared for match in matches), default=0)
        for match in sorted(matches, key=lambda match: -match.reach):
            # Reading a whole entry for the few tokens of a template would not pay.
            if match.reach >= LEAST_FRESH_TOKENS // 2 and (sequence := self._read(match)):
                with suppress(OSError):
                    os.utime(match.path)
                return Found(sequence, shared)
        return Found(Sequence(self._layout), shared)

    def distances(self, fresh_tokens: int) -> tuple[int, ...]:
        return (0, 32, 256) if fresh_tokens >= LEAST_FRESH_TOKENS and self._limit else ()

    def keep(self, tokens: Tokens, snapshots: list[Sequence]) -> None:
        members: dict[str, NDArray[np.generic]] = {
            "key": np.frombuffer(self._key.encode(), np.uint8),
            "tokens": tokens.astype("<i4"),
            "lengths": np.array([snapshot.length for snapshot in snapshots], "<i4"),
        }
        # A longer snapshot's page starts with all that a shorter one's holds, and replaces it.
        for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.length):
            members |= _members(snapshot, snapshot.length)
        if (size := sum(member.nbytes for member in members.values())) > self._limit:
            return
        name = f"{self._key}-{hashlib.sha256(tokens.tobytes()).hexdigest()[:32]}.zip"
        with suppress(JModelsError, OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._shrink_to(self._limit - size)
            with (
                replacing(self._folder / name, 0o600, durable=False) as temporary,
                ZipFile(temporary, "w") as archive,
            ):
                for member, content in members.items():
                    archive.writestr(member, content.view(np.uint8).data)
            self._shrink_to(self._limit)  # another process may have written too

    def _matches(self, prefix: Tokens) -> Iterator[_Match]:
        with suppress(OSError):
            for path in (p for p in prompt_cache_entries() if p.name.startswith(self._key)):
                with _dropping_if_damaged(path), _open(path) as archive:
                    if archive.read("key") != self._key.encode():
                        raise ValueError("it is another model's")
                    tokens = np.frombuffer(archive.read("tokens"), "<i4")
                    lengths = np.frombuffer(archive.read("lengths"), "<i4")
                    for length in lengths[:MOST_SNAPSHOTS].tolist():
                        if not 0 < length <= len(tokens):
                            raise ValueError("a snapshot is longer than its tokens")
                        shared = shared_length(tokens[:length], prefix)
                        yield _Match(path, shared, length, self._layout.reach(length, shared))

    def _read(self, match: _Match) -> Sequence | None:
        sequence = Sequence(self._layout, match.reach)
        with _dropping_if_damaged(match.path), _open(match.path) as archive:
            wanted = _members(sequence, match.length)
            for name in wanted.keys() | archive.namelist():
                content = np.frombuffer(archive.read(name), np.uint8)
                if name in wanted:
                    wanted[name][:] = content.reshape(wanted[name].shape)
            return sequence
        return None

    def _shrink_to(self, limit: int) -> None:
        """What was used longest ago goes first."""
        files = []
        for path in prompt_cache_entries():
            with suppress(OSError):
                about = path.stat()
                files.append((about.st_mtime_ns, about.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > limit:
                path.unlink(missing_ok=True)


def _members(sequence: Sequence, length: int) -> dict[str, NDArray[np.uint8]]:
    pages = {f"page-{page}-{table}": memory for (page, table), memory in sequence.pages.items()}
    return pages | {f"state-{length}": sequence.states[0]}


def _open(path: Path) -> ZipFile:
    """Members that are neither compressed nor overlap take no more to read than the file does."""
    archive = ZipFile(path)
    members = archive.infolist()
    is_plain = all(
        m.compress_type == ZIP_STORED and m.compress_size == m.file_size for m in members
    )
    if not is_plain or sum(member.file_size for member in members) > path.stat().st_size:
        archive.close()
        raise ValueError("it holds more than its size")
    return archive


@contextmanager
def _dropping_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE:
        with suppress(OSError):
            path.unlink()
