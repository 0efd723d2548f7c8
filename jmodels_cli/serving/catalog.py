"""The models of one server. They share a device, and so its threads and its memory.

Of several, each is loaded when a request first needs it. When memory is short, the one that has
been idle longest is closed. A request whose model does not fit beside the busy ones waits for them,
and later requests wait behind it.
"""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.engine.device import AbortedError
from jmodels_cli.engine.native import DefaultFloatMode
from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.reporting import log_line
from jmodels_cli.serving.job import Service
from jmodels_cli.serving.protocol import ApiError, Cancellation
from jmodels_cli.store.resolving import check_usable, open_model
from jmodels_cli.vision import could_see

# Nothing announces a client that hangs up, or memory that another process frees.
POLL_SECONDS = 0.1
# Two models work at once only if there is room for a context of this length. Otherwise a request
# could run out of memory that the other model's weights hold.
USUAL_CONTEXT = 8192
_FILE_OR_REPOSITORY = re.compile(r"[/\\]|\.gguf$")


@dataclass(eq=False)
class Entry:
    name: str
    source: str
    options: LoadOptions
    tasks: list[str]
    ctx_size: int
    weight_bytes: int
    context_bytes: int  # The KV cache of a USUAL_CONTEXT.
    could_see: bool  # Projectors are made for such a model.
    model: LoadedModel | None = None
    last_used: float = 0

    def is_also_called(self, name: object) -> bool:
        """A file's name may lack its suffix, and `list` prints a hub name with its type."""
        if not isinstance(name, str):
            return False
        repository, _, quant = name.lower().partition(":")
        own_repository, _, own_quant = self.name.lower().partition(":")
        is_same_type = quant == own_quant or not (quant and own_quant)
        return self.name == f"{name}.gguf" or (repository == own_repository and is_same_type)

    @staticmethod
    def of(
        name: str, source: str, options: LoadOptions, file: GGUFFile, network: Network
    ) -> "Entry":
        context = network.graph.cache.size(min(network.ctx_size, USUAL_CONTEXT))
        return Entry(
            name,
            source,
            options,
            network.tasks,
            network.ctx_size,
            network.weights.size,
            context if "generate" in network.tasks else 0,
            could_see(file),
        )


@dataclass(eq=False)
class Turn:
    """A request's place in the line for a model."""

    entry: Entry
    is_served: bool = False  # Its model stays loaded until it leaves.
    is_blocked: bool = False  # It waits for other models' memory, so later requests wait too.
    needs_all_memory: bool = False  # Its model has failed to load beside the busy ones.


class Catalog:
    def __init__(
        self,
        models: dict[str, str],
        parse_special: bool,
        options: LoadOptions,
        truncate: bool = False,
    ) -> None:
        """`models` are by their public names."""
        self._parse_special = parse_special
        self._truncate = truncate
        self._changed = threading.Condition()  # No model is loaded or closed under it.
        self._turns: list[Turn] = []  # In order of arrival.
        self._loading: Entry | None = None
        self._device = options.new_device()
        self.entries: list[Entry] = []
        for name, source in models.items():
            if len(models) == 1:
                model = LoadedModel.load(source, options, device=self._device)
                entry = Entry.of(name, source, options, model.weights.file, model.weights.network)
                entry.model = model
            else:
                entry = Entry.of(name, source, options, *_checked(name, source, options))
                self._device.memory.unload = self._unload_one
            self.entries.append(entry)
            # These are for the first model alone.
            options = replace(
                options, draft=None, lora=None, lora_scale=None, template=None, mmproj=None
            )

    @property
    def may_see(self) -> bool:
        return any(entry.could_see for entry in self.entries)

    def close(self) -> None:
        for entry in self.entries:
            if entry.model:
                entry.model.close()
        self._device.close()

    def find(self, name: object, task: str | None = None) -> Entry:
        """A request that names none of the models gets the only one that can do its task, unless it
        asks for another file or repository. A name is only ever compared, and never opened."""
        if len(self.entries) == 1:
            return self.entries[0]
        found = [entry for entry in self.entries if entry.name == name]
        found = found or [entry for entry in self.entries if entry.is_also_called(name)]
        if not (found or _FILE_OR_REPOSITORY.search(str(name))):
            found = [entry for entry in self.entries if task in entry.tasks]
        if len(found) == 1:
            return found[0]
        names = ", ".join(entry.name for entry in self.entries)
        if name is None:
            raise ApiError(f"model must be given; this server has {names}", "model")
        message = f"there is no such model: {str(name)[:200]!r}; this server has {names}"
        raise ApiError(message, "model", 404, "model_not_found")

    @contextmanager
    def turn(self, entry: Entry) -> Iterator[Turn]:
        """Joins the line for a model. It never waits."""
        turn = Turn(entry)
        with self._changed:
            self._turns.append(turn)
        try:
            yield turn
        finally:
            with self._changed:
                self._turns.remove(turn)
                entry.last_used = time.monotonic()
                self._changed.notify_all()

    def service(self, turn: Turn, cancellation: Cancellation) -> Service:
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
                    self._changed.notify_all()
                    return Service(entry.model, entry.name, self._parse_special, self._truncate)
                self._loading = entry
            try:
                self._load(turn)
            finally:
                with self._changed:
                    self._loading = None
                    self._changed.notify_all()

    def _has_come(self, turn: Turn) -> bool:
        """A request for a loaded model may pass one that only waits for a load to finish."""
        if turn not in self._turns:
            raise AbortedError
        earlier = self._turns[: self._turns.index(turn)]
        waiting = [other for other in earlier if not other.is_served]
        if any(other.is_blocked for other in waiting):
            return False
        # Two loads at once would count on the same free memory.
        if not turn.entry.model and (waiting or self._loading):
            return False
        busy = self._busy() - {turn.entry}
        turn.is_blocked = bool(busy) and (turn.needs_all_memory or not self._fits(turn.entry))
        return not turn.is_blocked

    def _fits(self, entry: Entry) -> bool:
        """Says whether a model has room to work, beside what running requests were promised."""
        incoming = {entry, self._loading} - {None, *self._loaded()}
        needed = entry.context_bytes + sum(other.weight_bytes for other in incoming if other)
        idle = sum(other.weight_bytes for other in self._idle() if other is not entry)
        return not needed or needed <= self._device.memory.unpromised() + idle

    def _load(self, turn: Turn) -> None:
        """Leaves the model unloaded if it might fit once the others have gone."""
        entry = turn.entry
        try:
            model = LoadedModel.load(entry.source, entry.options, device=self._device)
        except OutOfMemoryError:
            if not self._unload_one():
                if not self._loaded():
                    raise
                turn.needs_all_memory = True
            return
        except (JModelsError, OSError) as error:
            log_line(f"{entry.name} cannot be loaded: {error}")
            raise ApiError(
                f"{entry.name} cannot be loaded; see the server's log", status=500
            ) from None
        log_line(f"loaded {entry.name} in {model.load_s:.2f} s")
        entry.last_used = time.monotonic()
        entry.model = model

    def _loaded(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.model]

    def _busy(self) -> set[Entry]:
        served = {turn.entry for turn in self._turns if turn.is_served}
        return served | {self._loading} if self._loading else served

    def _idle(self) -> list[Entry]:
        busy = self._busy()
        return [entry for entry in self._loaded() if entry not in busy]

    def _unload_one(self) -> bool:
        with self._changed:
            entry = min(self._idle(), key=lambda entry: entry.last_used, default=None)
            if not entry or not (model := entry.model):
                return False
            entry.model = None
        model.close()
        log_line(f"unloaded {entry.name}, since memory is short")
        return True


def _checked(name: str, source: str, options: LoadOptions) -> tuple[GGUFFile, Network]:
    """Downloads and checks a model at the start, so that no request waits for the hub, or is the
    first to meet a mistake."""
    try:
        with DefaultFloatMode():
            file = options.open(source)
            if options.draft and options.speculate:
                open_model(options.draft, "draft")
            return file, check_usable(
                file, options.numerics(), options.ctx_size, options.adapter(file)
            )
    except JModelsError as error:
        raise JModelsError(f"{name}: {error}") from None
