"""What a sequence remembers: keys and values, in pages that are allocated as it grows and freed
behind its windows, and the state of its recurrent layers."""

import copy
from dataclasses import asdict, dataclass, replace

import numpy as np

from jmodels_cli.engine.native import PAGE, Bytes, allocate, lib, padded
from jmodels_cli.errors import JModelsError


@dataclass(frozen=True)
class Heads:
    """The shape of a layer's attention."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int = 0  # A query sees this many positions, its own included, or with 0 all of them.
    bidirectional: bool = False  # It sees as far ahead too, so a text must go through in one pass.
    softcap: float = 0  # It applies to the scores.
    latent: bool = False  # A value is the end of its key, and is not stored again.
    sees_spans: bool = False  # The rows of a picture see each other, and text stays causal.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.heads > self.kv_heads * lib.JM_MAX_GROUP:
            raise JModelsError(
                f"{self.heads} heads cannot share {self.kv_heads} KV heads: each must serve "
                f"the same number, and at most {lib.JM_MAX_GROUP}"
            )
        if (size := max(self.key_size, self.value_size)) > lib.JM_MAX_HEAD:
            raise JModelsError(f"a head has {size} dimensions, and the limit is {lib.JM_MAX_HEAD}")

    @property
    def partial_floats(self) -> int:
        """The size of one row's attention over one page, before pages are merged."""
        return int(self.heads * (lib.JM_PARTIAL_HEAD + padded(self.value_size)))


@dataclass(frozen=True)
class LayerCache(Heads):
    """A jm_cache: the shape, and where in which page table the layer's keys and values lie."""

    table: int = 0
    offset: int = 0
    quantized: bool = False

    @property
    def page_bytes(self) -> int:
        """A quantized position has a float32 scale for its key, and another for its value."""
        sizes = [self.key_size] if self.latent else [self.key_size, padded(self.value_size)]
        position = sum(size + 4 if self.quantized else 2 * size for size in sizes)
        return self.kv_heads * PAGE * position


class CacheLayout:
    """Layers with the same window share pages, and so a page table."""

    def __init__(self, quantized: bool = False) -> None:
        self.quantized = quantized
        self.page_bytes: dict[int, int] = {}  # The keys are windows, in the order of the tables.
        self.partial_floats = 0
        self.state_bytes = 0
        self.is_bidirectional = False
        self._overwritten: dict[int, LayerCache] = {}  # By window, a bidirectional layer's room.

    def add(self, heads: Heads) -> LayerCache:
        """No later pass reads a bidirectional layer's keys, so the next layer overwrites them."""
        taken = self.page_bytes.setdefault(heads.window, 0)
        table = list(self.page_bytes).index(heads.window)
        layer = LayerCache(**asdict(heads), table=table, offset=taken, quantized=self.quantized)
        if heads.bidirectional:
            self.is_bidirectional = True
            earlier = self._overwritten.get(heads.window)
            if earlier and earlier.page_bytes >= layer.page_bytes:
                return replace(layer, offset=earlier.offset)
            self._overwritten[heads.window] = layer
        self.page_bytes[heads.window] = taken + layer.page_bytes
        return layer

    def add_state(self, floats: int) -> int:
        """Makes room for a recurrent layer's state, and returns its offset in floats."""
        self.state_bytes += 4 * floats
        return self.state_bytes // 4 - floats

    def size(self, length: int) -> int:
        """Returns the bytes of a sequence that holds `length` tokens."""
        return 2 * self.state_bytes + sum(
            size * (_pages(length) - _first_page(window, length))
            for window, size in self.page_bytes.items()
        )

    def growth(self, count: int) -> int:
        """Returns the most bytes that a sequence allocates for `count` more tokens."""
        return _pages(count) * sum(self.page_bytes.values())

    def snapshot_bytes(self) -> int:
        """Returns the most that a fork holds beside a sequence that goes on: a state, the last
        page, and the pages that the sequence's windows leave behind."""
        pages = (size * (1 + _pages(window)) for window, size in self.page_bytes.items())
        return self.state_bytes + sum(pages)

    def reusable(self, length: int, wanted: int) -> int:
        """Says how many of its first `wanted` tokens a sequence of `length` can go on from. It is
        all or none, since a state cannot rewind, and nor can a window whose pages are gone."""
        if wanted >= length:
            return length
        has_pages = all(_first_page(w, wanted) == _first_page(w, length) for w in self.page_bytes)
        return wanted if has_pages and not self.state_bytes else 0

    def bytes_seen(self, position: int) -> int:
        """Adds up the keys and values that a token attends to, and the state, read and written."""
        return 2 * self.state_bytes + sum(
            size // PAGE * min(position + 1, window or position + 1)
            for window, size in self.page_bytes.items()
        )


class Sequence:
    """What the tokens of one text have left in the KV cache."""

    def __init__(self, layout: CacheLayout, length: int = 0) -> None:
        """With a `length`, it has blank pages for that many tokens, which the caller fills."""
        self.layout = layout
        self.shift = 0  # Text is rotated by its slot plus this. A picture may take few positions.
        self.addresses = np.zeros((0, len(layout.page_bytes)), np.uint64)  # [page][table]
        self.pages: dict[tuple[int, int], Bytes] = {}
        # The length and the states change in one assignment, which Ctrl-C cannot leave half done.
        self._committed = length, [allocate(layout.state_bytes), allocate(layout.state_bytes)]
        self.reserve(0)

    @property
    def length(self) -> int:
        return self._committed[0]

    @property
    def states(self) -> list[Bytes]:
        """A state cannot rewind, so a forward pass reads the first and writes the second. A pass
        over a draft writes one for each row."""
        return self._committed[1]

    def allocations(self) -> list[Bytes]:
        """Lists the memory that it has written."""
        return [*self.states, *self.pages.values()] if self.length else []

    def has_room(self, count: int) -> bool:
        return self.length + count <= len(self.addresses) * PAGE

    def reserve(self, count: int) -> None:
        """Allocates the pages for `count` more tokens."""
        for page in range(len(self.addresses), _pages(self.length + count)):
            row = np.zeros((1, len(self.layout.page_bytes)), np.uint64)
            for table, (window, size) in enumerate(self.layout.page_bytes.items()):
                if page >= _first_page(window, self.length):
                    self.pages[page, table] = allocate(size)
                    row[0, table] = self.pages[page, table].ctypes.data
            self.addresses = np.vstack([self.addresses, row])

    def hold_states(self, rows: int) -> None:
        """Allocates or frees states, so that there is one for each row of a draft."""
        states = self.states[: rows + 1]
        states += (allocate(self.layout.state_bytes) for _ in range(len(states), rows + 1))
        self._committed = self.length, states

    def commit(self, count: int, of_draft: bool = False) -> None:
        """Keeps the tokens of a finished forward pass. Until then, the next one overwrites them."""
        start = self.length
        states = self.states.copy()
        last = count if of_draft and self.layout.state_bytes else 1
        states[0], states[last] = states[last], states[0]
        self._committed = start + count, states
        for table, window in enumerate(self.layout.page_bytes):
            for page in range(_first_page(window, start), _first_page(window, start + count)):
                self.addresses[page, table] = 0
                del self.pages[page, table]

    def fork(self, length: int | None = None) -> "Sequence":
        """Copies the first `length` tokens, which must be reusable, to go on independently. Full
        pages never change, so they are shared."""
        length = self.length if length is None else length
        assert self.layout.reusable(self.length, length) == length
        twin = Sequence(self.layout)
        full = length // PAGE
        twin._committed = length, twin.states
        twin.states[0][:] = self.states[0]
        twin.addresses = self.addresses[:full].copy()
        twin.pages = {key: memory for key, memory in self.pages.items() if key[0] < full}
        twin.reserve(0)
        for key, memory in twin.pages.items():
            if key[0] == full:
                memory[:] = self.pages[key]
        return twin

    def branch(self, back: int = 0) -> "Sequence":
        """Returns a twin that shares every page, and may go on for as long as this one stands
        still. One that starts `back` slots earlier must only read, and keeps its position."""
        twin = copy.copy(self)
        states = self.states
        twin.addresses = self.addresses.copy()
        twin.pages = self.pages.copy()
        if self.layout.state_bytes:
            states = [allocate(self.layout.state_bytes) for _ in range(2)]
            states[0][:] = self.states[0]
        twin._committed = self.length - back, states
        twin.shift += back
        return twin


def _pages(length: int) -> int:
    return -(-length // PAGE)


def _first_page(window: int, position: int) -> int:
    return max(0, position - window + 1) // PAGE if window else 0
