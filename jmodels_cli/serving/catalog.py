"""The loaded models of one server. They share a device, and so its threads and its memory.

Each is loaded when a request first needs it, and closed once it has been idle for its time. When
memory is short, the one that has been idle longest is closed sooner. A request whose model does not
fit beside the busy ones waits for them, and later requests wait behind it.
"""

import gc
import math
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from jmodels_cli.architectures import build_network
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.engine.device import AbortedError
from jmodels_cli.engine.native import DefaultFloatMode
from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.reporting import log_line
from jmodels_cli.serving.listings import Library, Listing, called
from jmodels_cli.serving.protocol import ApiError, Cancellation, Json
from jmodels_cli.store.resolving import check_usable, open_model
from jmodels_cli.system.resources import return_free_memory
from jmodels_cli.vision import could_see

# Nothing announces a client that hangs up, or memory that another process frees.
POLL_SECONDS = 0.1
# A closed model's last request may still refer to its tokenizer, so the heap is tidied after this.
TIDY_SECONDS = 0.5
# Two models work at once only if there is room for a context of this length. Otherwise a request
# could run out of memory that the other model's weights hold.
USUAL_CONTEXT = 8192
LONGEST_CONTEXT = 1 << 22  # It stands for that of a model which is yet to be found.
MOST_NAMES_SHOWN = 8
_FILE_OR_REPOSITORY = re.compile(r"[/\\]|\.gguf$")


@dataclass(frozen=True)
class Facts:
    """What a model's header tells, before its weights are read."""

    path: Path
    tasks: list[str]
    ctx_size: int
    weight_bytes: int
    context_bytes: int  # The KV cache of a USUAL_CONTEXT.
    could_see: bool  # Projectors are made for such a model.

    @staticmethod
    def of(file: GGUFFile, network: Network) -> "Facts":
        context = network.graph.cache.size(min(network.ctx_size, USUAL_CONTEXT))
        return Facts(
            file.path,
            network.tasks,
            network.ctx_size,
            network.weights.size,
            context if "generate" in network.tasks else 0,
            could_see(file),
        )


@dataclass(eq=False)
class Entry:
    """One copy of a model, which several names may share."""

    listing: Listing  # The name that it was last loaded for.
    facts: Facts
    model: LoadedModel | None = None
    last_used: float = 0
    keep_alive: float = 0
    asked_keep_alive: float | None = None  # A request's choice holds until the model is closed.
    description: Json = field(default_factory=dict)  # /api/show keeps what it has found out here.

    @property
    def expiry(self) -> float:
        asked = self.asked_keep_alive
        return self.last_used + (self.keep_alive if asked is None else asked)


@dataclass(eq=False)
class Turn:
    """A request's place in the line for a model."""

    listing: Listing
    entry: Entry
    keep_alive: float | None
    is_served: bool = False  # Its model stays loaded until it leaves.
    is_blocked: bool = False  # It waits for other models' memory, so later requests wait too.
    needs_all_memory: bool = False  # Its model has failed to load beside the busy ones.


class Catalog:
    def __init__(self, library: Library, answers_any_name: bool = True) -> None:
        """With `answers_any_name`, a request that names none of the models gets the only one that
        can do its task, unless it asks for another file or repository."""
        self.library = library
        self._answers_any_name = answers_any_name and not library.can_grow
        self._changed = threading.Condition()  # No model is loaded or closed under it.
        self._entries: dict[object, Entry] = {}  # These are by their listings' keys.
        self._inspecting: dict[object, threading.Lock] = {}
        self._loaded: list[Entry] = []
        self._turns: list[Turn] = []  # In order of arrival.
        self._loading: Entry | None = None
        self._closing = 0  # So many models are giving their memory back.
        self._tidy_at = math.inf
        self._is_closed = False
        self._device = library.options.new_device()
        pinned = library.scan()[: len(library.pinned)] if library.pinned else []
        if len(pinned) == 1 and not library.can_grow:
            self._preload(pinned[0])
        else:
            self._device.memory.unload = self._unload_one
            for listing in pinned:
                self._entries[listing.key] = self._entries.get(listing.key) or _checked(listing)
        self._keeper = threading.Thread(target=self._keep_time, daemon=True)
        self._keeper.start()

    @property
    def may_see(self) -> bool:
        return self.library.can_grow or any(facts.could_see for facts in self._all_facts())

    @property
    def longest_context(self) -> int:
        known = [facts.ctx_size for facts in self._all_facts()]
        return max([*known, LONGEST_CONTEXT if self.library.can_grow else 1])

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._keeper.join()
        for entry in self._loaded:
            if entry.model:
                entry.model.close()
        self._device.close()

    def listings(self) -> list[Listing]:
        """Scans the library, and lets go of the models whose files have changed or gone."""
        listings = self.library.scan()
        offered = {listing.key for listing in listings}
        with self._changed:
            for key in self._entries.keys() - offered:
                self._entries.pop(key).asked_keep_alive = 0
                self._inspecting.pop(key, None)
            self._changed.notify_all()
        return listings

    def loaded(self) -> list[tuple[Entry, float]]:
        """Returns each loaded model, and the seconds for which it would stay if left idle."""
        with self._changed:
            wanted = {turn.entry for turn in self._turns}
            now = time.monotonic()
            return [(e, e.expiry - (e.last_used if e in wanted else now)) for e in self._loaded]

    def facts_of(self, listing: Listing) -> Facts | None:
        entry = self._entries.get(listing.key)
        return entry.facts if entry else None

    def find(self, name: object, task: str | None = None) -> Listing:
        if recent := self.library.recent(name):
            return recent
        listings = self.listings()
        if found := called(name, listings) or self._stand_in(name, task, listings):
            return found
        names = ", ".join(listing.name for listing in listings[:MOST_NAMES_SHOWN]) or "none"
        if len(listings) > MOST_NAMES_SHOWN:
            names += f" and {len(listings) - MOST_NAMES_SHOWN} more"
        if name is None:
            raise ApiError(f"model must be given; this server has {names}", "model")
        message = f"there is no such model: {str(name)[:200]!r}; this server has {names}"
        raise ApiError(message, "model", 404, "model_not_found")

    def entry(self, listing: Listing) -> Entry:
        """Reads the model's header the first time, which for a folder means converting it."""
        with self._inspecting.setdefault(listing.key, threading.Lock()):
            if not (entry := self._entries.get(listing.key)):
                with explaining_failure(listing), DefaultFloatMode():
                    file = listing.open()
                    entry = Entry(listing, Facts.of(file, network_of(listing, file)))
                with self._changed:
                    self._entries[listing.key] = entry
            return entry

    @contextmanager
    def turn(
        self, listing: Listing, entry: Entry, keep_alive: float | None = None
    ) -> Iterator[Turn]:
        """Joins the line for a model. It never waits."""
        turn = Turn(listing, entry, keep_alive)
        with self._changed:
            self._turns.append(turn)
        try:
            yield turn
        finally:
            with self._changed:
                self._turns.remove(turn)
                entry.last_used = time.monotonic()
                self._changed.notify_all()

    def model(self, turn: Turn, cancellation: Cancellation) -> LoadedModel:
        """Waits for the turn to come, and loads its model if need be."""
        entry = turn.entry
        while True:
            with self._changed:
                cancellation.check()
                if not self._has_come(turn):
                    self._changed.wait(POLL_SECONDS)
                    continue
                if entry.model:
                    turn.is_served = True
                    entry.keep_alive = max(entry.keep_alive, turn.listing.keep_alive)
                    if turn.keep_alive is not None:
                        entry.asked_keep_alive = turn.keep_alive
                    self._changed.notify_all()
                    return entry.model
                self._loading = entry
            try:
                self._load(turn)
            finally:
                with self._changed:
                    self._loading = None
                    self._changed.notify_all()

    def dismiss(self, listing: Listing) -> None:
        """Closes a model now, or else once the requests for it are done."""
        with self._changed:
            entry = self._entries.get(listing.key)
            if not (entry and entry.model):
                return
            entry.asked_keep_alive = 0
        self._close_expired()

    def _all_facts(self) -> list[Facts]:
        with self._changed:
            return [entry.facts for entry in self._entries.values()]

    def _stand_in(
        self, name: object, task: str | None, listings: Sequence[Listing]
    ) -> Listing | None:
        if len(listings) == 1 and (self._answers_any_name or name is None):
            return listings[0]
        if self.library.can_grow or not (self._answers_any_name or name is None):
            return None
        if isinstance(name, str) and ":" in name:  # `list` prints a hub name with its type.
            repository = name.lower().partition(":")[0]
            if bare := [listing for listing in listings if listing.name.lower() == repository]:
                return bare[0]
        able = [each for each in listings if task in self.entry(each).facts.tasks]
        return able[0] if len(able) == 1 and not _FILE_OR_REPOSITORY.search(str(name)) else None

    def _has_come(self, turn: Turn) -> bool:
        """A request for a loaded model may pass one that only waits for a load to finish."""
        if turn not in self._turns:
            raise AbortedError
        earlier = self._turns[: self._turns.index(turn)]
        waiting = [other for other in earlier if not other.is_served]
        if any(other.is_blocked for other in waiting):
            return False
        # Two loads at once would count on the same free memory.
        if not turn.entry.model and (waiting or self._loading or self._closing):
            return False
        busy = self._busy() - {turn.entry}
        turn.is_blocked = bool(busy) and (turn.needs_all_memory or not self._fits(turn.entry))
        return not turn.is_blocked

    def _fits(self, entry: Entry) -> bool:
        """Says whether a model has room to work, beside what running requests were promised."""
        incoming = {entry, self._loading} - {None, *self._loaded}
        needed = entry.facts.context_bytes
        needed += sum(other.facts.weight_bytes for other in incoming if other)
        idle = sum(other.facts.weight_bytes for other in self._idle() if other is not entry)
        return not needed or needed <= self._device.memory.unpromised() + idle

    def _preload(self, listing: Listing) -> None:
        model = LoadedModel.load(listing.source, listing.options, device=self._device)
        entry = Entry(listing, Facts.of(model.weights.file, model.weights.network))
        self._entries[listing.key] = entry
        self._hold(entry, listing, model)

    def _load(self, turn: Turn) -> None:
        """Leaves the model unloaded if it might fit once the others have gone."""
        listing = turn.listing
        try:
            with explaining_failure(listing):
                listing.check_here()
                model = LoadedModel.load(listing.source, listing.options, device=self._device)
        except OutOfMemoryError:
            if not self._unload_one():
                if not self._loaded and not self._closing:
                    raise
                turn.needs_all_memory = True
            return
        log_line(f"loaded {listing.name} in {model.load_s:.2f} s")
        self._hold(turn.entry, listing, model)

    def _hold(self, entry: Entry, listing: Listing, model: LoadedModel) -> None:
        with self._changed:
            entry.listing = listing
            entry.facts = Facts.of(model.weights.file, model.weights.network)
            entry.model = model
            entry.last_used = time.monotonic()
            entry.keep_alive = listing.keep_alive
            entry.asked_keep_alive = None
            self._loaded.append(entry)

    def _busy(self) -> set[Entry]:
        served = {turn.entry for turn in self._turns if turn.is_served}
        return served | {self._loading} if self._loading else served

    def _idle(self) -> list[Entry]:
        busy = self._busy()
        return [entry for entry in self._loaded if entry not in busy]

    def _unwanted(self) -> list[Entry]:
        wanted = {turn.entry for turn in self._turns}
        return [entry for entry in self._idle() if entry not in wanted]

    def _keep_time(self) -> None:
        while not self._is_closed:
            self._close_expired()
            if self._tidy_at <= time.monotonic():
                self._tidy_at = math.inf
                gc.collect()
                return_free_memory()
            with self._changed:
                due = min([self._tidy_at, *(entry.expiry for entry in self._unwanted())])
                if not self._is_closed:
                    self._changed.wait(min(due - time.monotonic(), 3600))

    def _close_expired(self) -> None:
        with self._changed:
            now = time.monotonic()
            expired = [self._take(entry) for entry in self._unwanted() if entry.expiry <= now]
        for name, model in expired:
            self._close(model, f"unloaded {name}, since it is idle")

    def _unload_one(self) -> bool:
        with self._changed:
            entry = min(self._idle(), key=lambda entry: entry.last_used, default=None)
            if not entry:
                return False
            name, model = self._take(entry)
        self._close(model, f"unloaded {name}, since memory is short")
        return True

    def _take(self, entry: Entry) -> tuple[str, LoadedModel]:
        model = entry.model
        assert model
        entry.model = None
        self._loaded.remove(entry)
        self._closing += 1
        return entry.listing.name, model

    def _close(self, model: LoadedModel, line: str) -> None:
        try:
            model.close()
        finally:
            with self._changed:
                self._closing -= 1
                self._tidy_at = min(self._tidy_at, time.monotonic() + TIDY_SECONDS)
                self._changed.notify_all()
        log_line(line)


def network_of(listing: Listing, file: GGUFFile) -> Network:
    options = listing.options
    return build_network(file, options.numerics(), options.ctx_size, adapter=options.adapter(file))


@contextmanager
def explaining_failure(listing: Listing) -> Iterator[None]:
    """Logs why a model cannot be loaded. Clients are told too, unless that would show a path."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except (JModelsError, OSError) as error:
        log_line(f"{listing.name} cannot be loaded: {error}")
        cause = str(error).replace(str(listing.path), "its file")
        cause = "see the server's log" if re.search(r"[/\\]", cause) else cause
        raise ApiError(f"{listing.name} cannot be loaded: {cause}", status=500) from None


def _checked(listing: Listing) -> Entry:
    """Checks a model at the start, so that no request is the first to meet a mistake."""
    options = listing.options
    try:
        with DefaultFloatMode():
            file = listing.open()
            if options.draft and options.speculate:
                open_model(options.draft, "draft")
            network = check_usable(
                file, options.numerics(), options.ctx_size, options.adapter(file)
            )
            return Entry(listing, Facts.of(file, network))
    except JModelsError as error:
        raise JModelsError(f"{listing.name}: {error}") from None
