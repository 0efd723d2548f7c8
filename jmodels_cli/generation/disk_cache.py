"""The prompt cache on disk, which processes share: `run`'s prompts, and a server's preambles.

An entry is a zip archive of one prompt's snapshots, with a checksum for every member:

    key             the model, the policy, the KV type and the numerics that it holds for
    tokens          little-endian int32; those below zero are parts of a picture's hash
    lengths         of the snapshots, likewise
    page-P-T        page P of page table T, as the kernels lay it out
    state-LENGTH    the recurrent state of one snapshot

Nothing on disk is an error. Whatever cannot be read or written is computed instead.
"""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.kv_cache import CacheLayout, Sequence
from jmodels_cli.engine.memory import MemoryAccount
from jmodels_cli.engine.native import PAGE, Bytes
from jmodels_cli.engine.weights import NUMERICS_VERSION
from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.generation.prompt_cache import (
    MemoryCache,
    PromptCache,
    Tokens,
    page_ends,
    shared_length,
)
from jmodels_cli.store.cache_folder import (
    prompt_cache_entries,
    prompt_cache_folder,
    prompt_cache_limit,
)
from jmodels_cli.system.files import replacing

LEAST_FRESH_TOKENS = 256  # A prompt that computed fewer is not worth a file.
MOST_SNAPSHOTS = 16
ENTRY_FORMAT = "0.1.0"  # It is part of every key, so it changes only with the format.
# The zip headers and the name of one member take no more than this.
MEMBER_BYTES = 256

# zipfile raises all of these on one wrong byte or another.
_DAMAGE = BadZipFile, EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError


@dataclass(frozen=True)
class _Match:
    path: Path
    shared: int
    length: int  # This snapshot is the one to read.
    usable: int  # The prompt can go on from this many of its tokens.


class DiskCache(PromptCache):
    keeps_replies = False

    def __init__(self, layout: CacheLayout, memory: MemoryAccount, identity: object) -> None:
        """`identity` stands for the model's file and its numerics."""
        super().__init__(layout, memory)
        self._folder = prompt_cache_folder()
        self.limit = prompt_cache_limit()
        key = ascii((NUMERICS_VERSION, ENTRY_FORMAT, identity))
        self._key = hashlib.sha256(key.encode()).hexdigest()[:32]

    def find(self, prompt: Tokens, preamble: tuple[int, ...] = ()) -> tuple[Sequence, int]:
        sequence, shared = self.read(prompt, 0)
        return sequence or Sequence(self._layout), shared

    def read(self, prompt: Tokens, known: int) -> tuple[Sequence | None, int]:
        """Is like `find`, for a caller that already has the first `known` tokens."""
        matches = list(self._matches(prompt[:-1])) if _work(prompt) >= LEAST_FRESH_TOKENS else []
        shared = max((match.shared for match in matches), default=0)
        for match in sorted(matches, key=lambda match: -match.usable):
            # The few tokens of a template are computed faster than they are read.
            is_worth_it = _work(prompt[known : match.usable]) >= LEAST_FRESH_TOKENS // 2
            if is_worth_it and (sequence := self._read(match)):
                with suppress(OSError):
                    os.utime(match.path)
                return sequence, shared
        return None, shared

    def distances(self, fresh: Tokens) -> tuple[int, ...]:
        return (0, 32, 256) if _work(fresh) >= LEAST_FRESH_TOKENS and self.limit else ()

    def keep(self, tokens: Tokens, snapshots: list[Sequence]) -> None:
        members: dict[str, NDArray[np.generic]] = {
            "key": np.frombuffer(self._key.encode(), np.uint8),
            "tokens": tokens.astype("<i4"),
            "lengths": np.array([snapshot.length for snapshot in snapshots], "<i4"),
        }
        # A longer snapshot's page starts with all that a shorter one's holds, and replaces it.
        for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.length):
            members |= _members(snapshot, snapshot.length)
        size = sum(member.nbytes + MEMBER_BYTES for member in members.values())
        if size > self.limit:
            return
        name = f"{self._key}-{hashlib.sha256(tokens.tobytes()).hexdigest()[:32]}.zip"
        with suppress(JModelsError, OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._shrink_to(self.limit - size)
            with (
                replacing(self._folder / name, 0o600, durable=False) as temporary,
                ZipFile(temporary, "w") as archive,
            ):
                for member, content in members.items():
                    archive.writestr(member, content.view(np.uint8).data)
            self._shrink_to(self.limit)  # Another process may have written too.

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
                        yield _Match(path, shared, length, self._layout.reusable(length, shared))

    def _read(self, match: _Match) -> Sequence | None:
        sequence = Sequence(self._layout, match.usable)
        with _dropping_if_damaged(match.path), _open(match.path) as archive:
            for name, memory in _members(sequence, match.length).items():
                memory[:] = np.frombuffer(archive.read(name), np.uint8).reshape(memory.shape)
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


class ServerCache(MemoryCache):
    """Keeps everything in memory, and the preambles of conversations on disk too.

    A preamble is written as far as its last whole page, since the rest of that page's memory holds
    the keys of a user's turn. Its key is not `run`'s, so no client can probe `run`'s prompts.
    """

    def __init__(self, layout: CacheLayout, memory: MemoryAccount, identity: object) -> None:
        super().__init__(layout, memory)
        self._disk = DiskCache(layout, memory, (identity, "preambles"))

    def find(self, prompt: Tokens, preamble: tuple[int, ...] = ()) -> tuple[Sequence, int]:
        sequence, shared = super().find(prompt)
        end = max(page_ends(preamble), default=0)
        if sequence.length >= end or not self._memory.make_room(self._layout.size(end)):
            return sequence, shared
        stored, shared_on_disk = self._disk.read(prompt[: end + 1], sequence.length)
        return stored or sequence, max(shared, shared_on_disk)

    def keep_preamble(
        self, tokens: Tokens, snapshots: list[Sequence], preamble: tuple[int, ...], cached: int
    ) -> None:
        lengths = page_ends(preamble)
        if not lengths or lengths[-1] - cached < LEAST_FRESH_TOKENS:
            return
        with suppress(MemoryError, OutOfMemoryError):
            parts = self._within_limit(snapshots, lengths)
            if parts and parts[-1].length - cached >= LEAST_FRESH_TOKENS:
                self._disk.keep(tokens[: parts[-1].length], parts)

    def _within_limit(self, snapshots: list[Sequence], lengths: list[int]) -> list[Sequence]:
        """Returns copies at the `lengths`, as far as they were computed and fit. Plain attention
        can be cut at any page, and the last copy serves every shorter prefix."""
        layout = self._layout
        if layout.reusable(lengths[-1], 1):
            computed = max(snapshot.length for snapshot in snapshots)
            page_bytes = layout.size(PAGE) + 4 * PAGE + MEMBER_BYTES * len(layout.page_bytes)
            fitting = (self._disk.limit - 8 * MEMBER_BYTES) // page_bytes
            lengths = [min(lengths[-1], computed // PAGE * PAGE, max(0, fitting) * PAGE)]
        parts = []
        for length in lengths:
            able = (s for s in snapshots if layout.reusable(s.length, length) == length)
            if length and (snapshot := next(able, None)):
                parts.append(snapshot.fork(length))
        return parts


def _work(keys: Tokens) -> int:
    """Counts tokens. A picture of any size takes long enough to be worth a file."""
    has_picture = (keys < 0).any()
    return len(keys) + LEAST_FRESH_TOKENS if has_picture else len(keys)


def _members(sequence: Sequence, length: int) -> dict[str, Bytes]:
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
    """An entry that the system cannot give us just now, as with too many open files, stays."""
    try:
        yield
    except _DAMAGE as error:
        cause = error if isinstance(error, OSError) else error.__context__
        # A damaged offset makes zipfile seek before the file's start, which is EINVAL.
        if not isinstance(cause, OSError) or cause.errno in (None, errno.EINVAL):
            with suppress(OSError):
                path.unlink()
