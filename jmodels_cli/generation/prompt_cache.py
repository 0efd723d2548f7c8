"""Sequences that later prompts can go on from. Logits never move, so reuse changes no answer.

A model that stays loaded keeps them in memory. `run` keeps them on disk, where processes share
them. An entry there is a zip archive of one prompt's snapshots, with a checksum for every member:

    key             the model, the policy, the KV type and the numerics that it holds for
    tokens          little-endian int32
    lengths         of the snapshots, likewise
    page-P-T        page P of page table T, as the kernels lay it out
    state-LENGTH    the recurrent state of one snapshot

Nothing on disk is an error. Whatever cannot be read or written is computed instead.
"""

import errno
import hashlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.kv_cache import CacheLayout, Sequence
from jmodels_cli.engine.memory import Footprint, MemoryAccount
from jmodels_cli.engine.native import PAGE, Bytes
from jmodels_cli.engine.weights import NUMERICS_VERSION
from jmodels_cli.errors import JModelsError
from jmodels_cli.store.cache_folder import (
    prompt_cache_entries,
    prompt_cache_folder,
    prompt_cache_limit,
)
from jmodels_cli.system import forks
from jmodels_cli.system.files import replacing

# Entries of less than a page take a page's memory and save little time, so few are kept.
MOST_SHORT_ENTRIES = 64
MOST_ENTRIES = 512  # Every request is compared with each entry.
LEAST_FRESH_TOKENS = 256  # A prompt that computed fewer is not worth a file.
MOST_SNAPSHOTS = 16
ENTRY_FORMAT = "0.1.0"  # It is part of every key, so it changes only with the format.

Tokens = NDArray[np.int32]

# zipfile raises all of these on one wrong byte or another.
_DAMAGE = BadZipFile, EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError


class PromptCache(ABC):
    keeps_replies: bool

    def __init__(self, layout: CacheLayout, memory: MemoryAccount) -> None:
        self._layout, self._memory = layout, memory

    @abstractmethod
    def find(self, prompt: Tokens) -> tuple[Sequence, int]:
        """Returns a new sequence with a prefix that is shorter than the prompt, and the longest
        prefix that any entry shares, even one that could not rewind to there."""

    @abstractmethod
    def keep(self, tokens: Tokens, snapshots: list[Sequence]) -> None:
        """Each snapshot holds a prefix of the tokens, and is never committed again."""

    @abstractmethod
    def distances(self, fresh_tokens: int) -> tuple[int, ...]:
        """Says how far before a prompt's end later prompts should be able to start. It is empty if
        so few newly computed tokens are not worth keeping."""

    def close(self) -> None:  # noqa: B027 (only a cache in memory holds anything)
        """Frees the entries that are in memory."""

    def snapshot_lengths(self, start: int, shared: int, end: int) -> list[int]:
        """Says where a prefill should stop for a snapshot, in ascending order. Windows and
        recurrent states cannot rewind, so they need one at each distance. Where this prompt parts
        from an earlier one, a third is likely to as well."""
        wanted = {end - distance for distance in self.distances(end - start)}
        lengths: list[int] = []
        for length in sorted(wanted and wanted | {shared}, reverse=True):
            is_covered = lengths and self._layout.reusable(lengths[-1], length) == length
            if length > start and not is_covered:
                lengths.append(length)
        has_room = lengths and self._memory.make_room(len(lengths) * self._layout.snapshot_bytes())
        return lengths[::-1] if has_room else []


def shared_length(first: Tokens, second: Tokens) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


class MemoryCache(PromptCache):
    keeps_replies = True

    def __init__(self, layout: CacheLayout, memory: MemoryAccount) -> None:
        super().__init__(layout, memory)
        self._entries: dict[Sequence, Tokens] = {}  # The one used longest ago comes first.
        self._is_closed = False
        self._changes = 0
        self._last_used = WeakKeyDictionary[Sequence, int]()  # It counts changes.
        self._footprint = 0, Footprint.of([])  # It held after that many changes.
        self.after_fork()
        forks.register(self)
        memory.add_cache(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may close a stream at any time.

    def find(self, prompt: Tokens) -> tuple[Sequence, int]:
        with self._lock:
            entries = list(self._entries.items())
            shared = {old: shared_length(seen, prompt[:-1]) for old, seen in entries}
            usable = {old: self._layout.reusable(old.length, size) for old, size in shared.items()}
            best = max(usable, key=usable.__getitem__, default=None)
            if best is None or not usable[best]:
                return Sequence(self._layout), max(shared.values(), default=0)
            self._entries[best] = self._entries.pop(best, dict(entries)[best])
            self._last_used[best] = self._changes
        return best.fork(usable[best]), max(shared.values())

    def keep(self, tokens: Tokens, snapshots: list[Sequence]) -> None:
        with self._lock:
            if self._is_closed:
                return
            for new in snapshots:
                self._last_used[new] = self._changes
                self._entries = {
                    old: seen
                    for old, seen in list(self._entries.items())
                    if not self._replaces(new, tokens, old, seen)
                } | {new: tokens[: new.length]}
            self._limit_count()
            self._changes += 1
        while len(self._entries) > len(snapshots) and self._memory.caches_outweigh_free():
            self.evict()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._entries = {}
            self._changes += 1

    def distances(self, fresh_tokens: int) -> tuple[int, ...]:
        # These are for going on, for the same prompt again, for a template that drops its last few
        # tokens in the next turn, and for other questions about one text.
        return (0, 1, 8, 64, 256, 1024) if fresh_tokens else ()

    def evict(self) -> bool:
        """Drops the entry that was used longest ago, and says whether there was one."""
        with self._lock:
            oldest = next(iter(self._entries), None)
            is_dropped = oldest is not None and self._entries.pop(oldest, None) is not None
            self._changes += 1
            return is_dropped

    def footprint(self) -> Footprint:
        """It takes no lock, since the account calls it under its own."""
        changes = self._changes
        counted, footprint = self._footprint
        if counted != changes:
            entries = list(self._entries)
            # A snapshot never writes its second state, which therefore takes no memory.
            footprint = Footprint.of(
                m for old in entries for m in (old.states[0], *old.pages.values())
            )
            self._footprint = changes, footprint
        return footprint

    def _limit_count(self) -> None:
        """Short entries go first, so that no number of small requests evicts a conversation. Long
        ones age too, or the cache would fill with the longest that it has ever seen."""

        def worth(entry: Sequence) -> float:
            return entry.length / (1 + self._changes - self._last_used[entry])

        short = [entry for entry in list(self._entries) if entry.length < PAGE]
        for entry in short[:-MOST_SHORT_ENTRIES]:
            self._entries.pop(entry, None)
        while len(self._entries) > MOST_ENTRIES:
            self._entries.pop(min(list(self._entries), key=worth), None)

    def _replaces(self, new: Sequence, tokens: Tokens, old: Sequence, seen: Tokens) -> bool:
        if old.length > new.length or (old.length and seen[-1] != tokens[old.length - 1]):
            return False
        as_useful = new.length == old.length or self._layout.reusable(new.length, 1) == 1
        return as_useful and shared_length(tokens[: new.length], seen) == old.length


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
        self._folder, self._limit = prompt_cache_folder(), prompt_cache_limit()
        key = ascii((NUMERICS_VERSION, ENTRY_FORMAT, identity))
        self._key = hashlib.sha256(key.encode()).hexdigest()[:32]

    def find(self, prompt: Tokens) -> tuple[Sequence, int]:
        matches = list(self._matches(prompt[:-1])) if len(prompt) >= LEAST_FRESH_TOKENS else []
        shared = max((match.shared for match in matches), default=0)
        for match in sorted(matches, key=lambda match: -match.usable):
            # Reading a whole entry for the few tokens of a template would not pay.
            if match.usable >= LEAST_FRESH_TOKENS // 2 and (sequence := self._read(match)):
                with suppress(OSError):
                    os.utime(match.path)
                return sequence, shared
        return Sequence(self._layout), shared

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
            self._shrink_to(self._limit)  # Another process may have written too.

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
