"""What a sequence remembers: keys and values, in pages that are allocated as it grows and freed
behind its windows, and the state of its recurrent layers."""

from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.memory import address
from jmodels_cli.engine.native import PAGE, allocate, lib, padded
from jmodels_cli.errors import JModelsError


@dataclass(frozen=True)
class Heads:
    """The shape of a layer's attention."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int = 0  # positions that a query sees, its own included; 0 for all

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.heads > self.kv_heads * lib.JM_MAX_GROUP:
            raise JModelsError(
                f"{self.heads} heads cannot share {self.kv_heads} KV heads: each must serve "
                f"the same number, and at most {lib.JM_MAX_GROUP}"
            )
        if (size := max(self.key_size, self.value_size)) > lib.JM_MAX_HEAD:
            raise JModelsError(f"a head has {size} dimensions, and the limit is {lib.JM_MAX_HEAD}")

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * PAGE * (self.key_size + padded(self.value_size)) * 2

    @property
    def partial_floats(self) -> int:
        """Of one row's attention over one page."""
        return int(self.heads * (lib.JM_PARTIAL_HEAD + padded(self.value_size)))


@dataclass(frozen=True)
class LayerCache(Heads):
    """As jm_cache."""

    table: int = 0
    offset: int = 0


class CacheLayout:
    """Layers with the same window share pages, and so a page table."""

    def __init__(self) -> None:
        self.page_bytes: dict[int, int] = {}  # by window, in the order of the tables
        self.partial_floats = 0
        self.state_bytes = 0

    def add(self, heads: Heads) -> LayerCache:
        offset = self.page_bytes.get(heads.window, 0)
        self.page_bytes[heads.window] = offset + heads.page_bytes
        table = list(self.page_bytes).index(heads.window)
        return LayerCache(**asdict(heads), table=table, offset=offset)

    def add_state(self, floats: int) -> int:
        """Returns the offset, in floats."""
        self.state_bytes += 4 * floats
        return self.state_bytes // 4 - floats

    def size(self, length: int) -> int:
        """Of a sequence that holds `length` tokens, in bytes."""
        return 2 * self.state_bytes + sum(
            size * (_pages(length) - _first_page(window, length))
            for window, size in self.page_bytes.items()
        )

    def reach(self, length: int, wanted: int) -> int:
        """How many of its first `wanted` tokens a sequence of `length` can go on from: all or none,
        since a state cannot rewind, and nor can a window whose pages are gone."""
        if wanted >= length:
            return length
        has_pages = all(_first_page(w, wanted) == _first_page(w, length) for w in self.page_bytes)
        return wanted if has_pages and not self.state_bytes else 0

    def bytes_seen(self, position: int) -> int:
        """Of the keys and values that a token attends to, and the state, read and written."""
        return 2 * self.state_bytes + sum(
            size // PAGE * min(position + 1, window or position + 1)
            for window, size in self.page_bytes.items()
        )


class Sequence:
    """The state of one text: what its tokens so far have left in the cache."""

    def __init__(self, layout: CacheLayout, length: int = 0) -> None:
        """With a `length`, it has blank pages for that many tokens, which the caller fills."""
        self.layout = layout
        self.length = length
        self.addresses = np.zeros((0, len(layout.page_bytes)), np.uint64)  # [page][table]
        self.pages: dict[tuple[int, int], NDArray[np.uint8]] = {}
        # A state cannot rewind, so a forward pass reads the first of these and writes the second.
        self.states = [allocate(layout.state_bytes) for _ in range(2)]
        self.reserve(0)

    def reserve(self, count: int) -> None:
        """Makes room for `count` more tokens."""
        for page in range(len(self.addresses), _pages(self.length + count)):
            row = np.zeros((1, len(self.layout.page_bytes)), np.uint64)
            for table, (window, size) in enumerate(self.layout.page_bytes.items()):
                if page >= _first_page(window, self.length):
                    self.pages[page, table] = allocate(size)
                    row[0, table] = address(self.pages[page, table])
            self.addresses = np.vstack([self.addresses, row])

    def commit(self, count: int) -> None:
        """Keeps the tokens of a finished forward pass. Until then, the next one overwrites them."""
        for table, window in enumerate(self.layout.page_bytes):
            for page in range(
                _first_page(window, self.length), _first_page(window, self.length + count)
            ):
                self.addresses[page, table] = 0
                del self.pages[page, table]
        self.states.reverse()
        self.length += count

    def fork(self, length: int | None = None) -> "Sequence":
        """A copy of the first `length` tokens, which must be within `CacheLayout.reach`, that goes
        on independently. Full pages never change, so they are shared."""
        twin = Sequence(self.layout)
        twin.length = self.length if length is None else length
        assert self.layout.reach(self.length, twin.length) == twin.length
        twin.states[0][:] = self.states[0]
        full = twin.length // PAGE
        twin.addresses = self.addresses[:full].copy()
        twin.pages = {key: memory for key, memory in self.pages.items() if key[0] < full}
        twin.reserve(0)
        for key, memory in twin.pages.items():
            if key[0] == full:
                memory[:] = self.pages[key]
        return twin


def _pages(length: int) -> int:
    return -(-length // PAGE)


def _first_page(window: int, position: int) -> int:
    return max(0, position - window + 1) // PAGE if window else 0
