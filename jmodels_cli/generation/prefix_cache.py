"""Sequences that later prompts can go on from. Logits never move, so reuse changes no answer."""

import threading
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.kv_cache import CacheLayout, Sequence
from jmodels_cli.system import forks

MOST_ENTRIES = 64
MOST_OLD_BYTES = 512 << 20  # beside the newest entry, which is kept whatever its size

Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class Found:
    sequence: Sequence  # the caller's own, and shorter than the prompt
    shared: int  # the longest prefix that any entry has, even if it could not rewind to there


class PromptCache(Protocol):
    keeps_replies: bool

    def find(self, prompt: Tokens) -> Found: ...

    def distances(self, fresh_tokens: int) -> tuple[int, ...]:
        """From a prompt's end, ascending: the places that a later prompt should be able to start
        from. Windows and recurrent states cannot rewind, so they need a snapshot at each."""

    def keep(self, tokens: Tokens, snapshots: list[Sequence]) -> None:
        """Each snapshot holds a prefix of the tokens, and never changes again."""


def shared_length(first: Tokens, second: Tokens) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


class MemoryCache:
    keeps_replies = True

    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        self._entries: dict[Sequence, Tokens] = {}  # the one used longest ago comes first
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may close a stream at any time

    def find(self, prompt: Tokens) -> Found:
        with self._lock:
            shared = {old: shared_length(seen, prompt[:-1]) for old, seen in self._entries.items()}
            reach = {old: self._layout.reach(old.length, size) for old, size in shared.items()}
            best = max(reach, key=reach.__getitem__, default=None)
            if best is None or not reach[best]:
                return Found(Sequence(self._layout), max(shared.values(), default=0))
            self._entries[best] = self._entries.pop(best)
        return Found(best.fork(reach[best]), max(shared.values()))

    def distances(self, fresh_tokens: int) -> tuple[int, ...]:
        # For going on, for the same prompt again, for a template that drops its last few tokens in
        # the next turn, and for other questions about one text.
        return 0, 1, 8, 64, 256, 1024

    def keep(self, tokens: Tokens, snapshots: list[Sequence]) -> None:
        with self._lock:
            for new in snapshots:
                self._entries = {
                    old: seen
                    for old, seen in self._entries.items()
                    if not self._replaces(new, tokens, old, seen)
                } | {new: tokens[: new.length]}
            budget = MOST_OLD_BYTES + self._layout.size(len(tokens))
            while len(self._entries) > MOST_ENTRIES or self._size() > budget:
                del self._entries[next(iter(self._entries))]

    def _replaces(self, new: Sequence, tokens: Tokens, old: Sequence, seen: Tokens) -> bool:
        as_useful = new.length == old.length or self._layout.reach(new.length, 1) == 1
        return as_useful and shared_length(tokens[: new.length], seen) == old.length

    def _size(self) -> int:
        pages = {id(page): len(page) for old in self._entries for page in old.pages.values()}
        return sum(pages.values()) + self._layout.state_bytes * len(self._entries)
