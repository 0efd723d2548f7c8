"""Sequences that later prompts can go on from. Logits never move, so reuse changes no answer.

A model that stays loaded keeps them in memory. disk_cache.py keeps them for later processes.
"""

import threading
from abc import ABC, abstractmethod
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.chat.templates import Prompt
from jmodels_cli.engine.kv_cache import CacheLayout, Sequence
from jmodels_cli.engine.memory import Footprint, MemoryAccount
from jmodels_cli.engine.native import PAGE
from jmodels_cli.system import forks

# Entries of less than a page take a page's memory and save little time, so few are kept.
MOST_SHORT_ENTRIES = 64
MOST_ENTRIES = 512  # Every request is compared with each entry.
# Agents end their system message with what changes, such as the state of a repository. Snapshots
# fall about this far before a preamble's end too.
PREAMBLE_DISTANCES = 256, 1024

Tokens = NDArray[np.int32]


class PromptCache(ABC):
    keeps_replies: bool

    def __init__(self, layout: CacheLayout, memory: MemoryAccount) -> None:
        self._layout = layout
        self._memory = memory

    @abstractmethod
    def find(self, prompt: Tokens, preamble: tuple[int, ...] = ()) -> tuple[Sequence, int]:
        """Returns a new sequence with a prefix that is shorter than the prompt, and the longest
        prefix that any entry shares, even one that could not rewind to there."""

    @abstractmethod
    def keep(self, tokens: Tokens, snapshots: list[Sequence]) -> None:
        """Each snapshot holds a prefix of the tokens, and is never committed again."""

    @abstractmethod
    def distances(self, fresh: Tokens) -> tuple[int, ...]:
        """Says how far before a prompt's end later prompts should be able to start. It is empty if
        so few newly computed tokens are not worth keeping."""

    def keep_preamble(  # noqa: B027 (only a server's cache does)
        self, tokens: Tokens, snapshots: list[Sequence], preamble: tuple[int, ...], cached: int
    ) -> None:
        """Keeps the preamble for later processes. The first `cached` tokens were not computed."""

    def close(self) -> None:  # noqa: B027 (only a cache in memory holds anything)
        """Frees the entries that are in memory."""

    def snapshot_lengths(self, prompt: Prompt, start: int, shared: int) -> list[int]:
        """Says where a prefill should stop for a snapshot, in ascending order. Windows and
        recurrent states cannot rewind, so they need one at each distance. Where this prompt parts
        from an earlier one, a third is likely to as well. Another conversation parts from it where
        its preamble ends, and another question where its last picture does."""
        end = len(prompt.tokens)
        wanted = {end - distance for distance in self.distances(prompt.keys()[start:])}
        if not wanted:
            return []
        wanted |= {shared, *prompt.preamble[-1:], *page_ends(prompt.preamble)}
        for picture in prompt.pictures:
            slots = picture.slots
            wanted = {slots.start if length in slots else length for length in wanted}
        wanted.update(picture.slots.stop for picture in prompt.pictures[-1:])
        lengths: list[int] = []
        for length in sorted(wanted, reverse=True):
            is_covered = lengths and self._layout.reusable(lengths[-1], length) == length
            if length > start and not is_covered:
                lengths.append(length)
        has_room = lengths and self._memory.make_room(len(lengths) * self._layout.snapshot_bytes())
        return lengths[::-1] if has_room else []


def page_ends(preamble: tuple[int, ...]) -> list[int]:
    """Returns the ascending lengths, in whole pages, from which another conversation may go on."""
    earlier = (preamble[-1] - distance for distance in PREAMBLE_DISTANCES if preamble)
    return sorted({length // PAGE * PAGE for length in (*preamble, *earlier) if length >= PAGE})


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
        self._changes = 0  # The number of changes so far is the cache's clock.
        self._last_used = WeakKeyDictionary[Sequence, int]()
        self._footprint = 0, Footprint.of([])  # The time of the last count, and its result.
        self.after_fork()
        forks.register(self)
        memory.add_cache(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may close a stream at any time.

    def find(self, prompt: Tokens, preamble: tuple[int, ...] = ()) -> tuple[Sequence, int]:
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

    def distances(self, fresh: Tokens) -> tuple[int, ...]:
        # These are for going on, for the same prompt again, for a template that drops its last few
        # tokens in the next turn, and for other questions about one text.
        return (0, 1, 8, 64, 256, 1024) if len(fresh) else ()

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
