"""The models of one server. They share a device, and so its threads and its memory.

Of several, each is loaded when a request first needs it. When memory is short, the one that has
been idle longest is closed, and a model that still does not fit waits for a busy one.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.engine.device import SETTING_NAMES, Device, Settings
from jmodels_cli.engine.native import DefaultFloatMode
from jmodels_cli.engine.weights import Numerics
from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.files.adapters import open_adapter
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.reporting import log_line
from jmodels_cli.serving.job import Service
from jmodels_cli.serving.protocol import ApiError, Cancellation
from jmodels_cli.store.resolving import check_usable, open_model

POLL_SECONDS = 0.1


@dataclass(eq=False)
class Entry:
    name: str
    tasks: list[str]
    ctx_size: int
    load: Callable[[], LoadedModel]
    model: LoadedModel | None = None
    requests: int = 0  # They use it, or wait for it to load.
    last_used: float = 0


class Catalog:
    def __init__(self, models: dict[str, str], parse_special: bool, **options: Any) -> None:
        """`models` are by their public names, and `options` are those of `LoadedModel.load`."""
        self._parse_special = parse_special
        self._lock = threading.Lock()  # Nothing else is called under it.
        self._loading = threading.Lock()  # Two loads at once would count on the same free memory.
        settings = {key: options.pop(key) for key in SETTING_NAMES & options.keys()}
        self._device = Device(Settings.choose(**settings))
        self.entries: list[Entry] = []
        for name, model in models.items():
            load = partial(LoadedModel.load, model, device=self._device, **options)
            if len(models) == 1:
                loaded = load()
                self.entries.append(Entry(name, loaded.tasks, loaded.context.size, load, loaded))
            else:
                network = _checked(name, model, options)
                self.entries.append(Entry(name, network.tasks, network.ctx_size, load))
                self._device.memory.unload = self._unload_one
            options = options | dict.fromkeys(("draft", "lora", "lora_scale", "template"))

    def close(self) -> None:
        for entry in self.entries:
            if entry.model:
                entry.model.close()
        self._device.close()

    def find(self, name: object, task: str | None = None) -> Entry:
        """A lone model answers to any name. A request that names none of several gets the only one
        that can do its task. A name is only ever compared, and never opened."""
        if len(self.entries) == 1:
            return self.entries[0]
        if name is None:
            found = [entry for entry in self.entries if task in entry.tasks]
        else:
            found = [entry for entry in self.entries if entry.name == name]
            found = found or [entry for entry in self.entries if entry.name == f"{name}.gguf"]
        if len(found) == 1:
            return found[0]
        names = ", ".join(entry.name for entry in self.entries)
        if name is None:
            raise ApiError(f"model must be given; this server has {names}", "model")
        message = f"there is no such model: {str(name)[:200]!r}; this server has {names}"
        raise ApiError(message, "model", 404, "model_not_found")

    @contextmanager
    def holding(self, entry: Entry) -> Iterator[None]:
        """Keeps a model from being unloaded. It never waits."""
        with self._lock:
            entry.requests += 1
        try:
            yield
        finally:
            with self._lock:
                entry.requests, entry.last_used = entry.requests - 1, time.monotonic()

    def service(self, entry: Entry, cancellation: Cancellation) -> Service:
        """Returns a model that the caller holds, which it first loads if need be."""
        while not (model := entry.model):
            cancellation.check()
            with self._loading:
                if not entry.model:
                    entry.model = self._try_loading(entry)
            while not entry.model and self._loaded() and not self._idle():
                cancellation.check()
                time.sleep(POLL_SECONDS)
        return Service(model, entry.name, self._parse_special)

    def _try_loading(self, entry: Entry) -> LoadedModel | None:
        """Returns None if it might fit once the others have gone."""
        try:
            model = entry.load()
        except OutOfMemoryError:
            if self._unload_one() or self._loaded():
                return None
            raise
        except (JModelsError, OSError) as error:
            log_line(f"{entry.name} cannot be loaded: {error}")
            raise ApiError(
                f"{entry.name} cannot be loaded; see the server's log", status=500
            ) from None
        log_line(f"loaded {entry.name} in {model.load_s:.2f} s")
        return model

    def _loaded(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.model]

    def _idle(self) -> list[Entry]:
        return [entry for entry in self._loaded() if not entry.requests]

    def _unload_one(self) -> bool:
        with self._lock:
            entry = min(self._idle(), key=lambda entry: entry.last_used, default=None)
            if not entry or not (model := entry.model):
                return False
            entry.model = None
        model.close()
        log_line(f"unloaded {entry.name}, since memory is short")
        return True


def _checked(name: str, model: str, options: dict[str, Any]) -> Network:
    """Downloads and checks a model at the start, so that no request waits for the hub, or is the
    first to meet a mistake."""
    try:
        with DefaultFloatMode():
            file = open_model(model)
            adapter = open_adapter(options.get("lora"), options.get("lora_scale"), file)
            if options.get("draft") and options.get("speculate"):
                open_model(options["draft"], "draft")
            numerics = Numerics(**{k: options[k] for k in ("policy", "kv_type") if k in options})
            return check_usable(file, numerics, options.get("ctx_size"), adapter)
    except JModelsError as error:
        raise JModelsError(f"{name}: {error}") from None
