"""What a server offers, by name. A request's name is only ever compared with these, so no request
can open another path or start a download."""

import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from jmodels_cli.errors import JModelsError, well_formed
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.glance import Glance, glance
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.options import DEFAULT_CONVERT_TYPE, DEFAULT_KEEP_ALIVE, Options
from jmodels_cli.reporting import log_line
from jmodels_cli.store import library
from jmodels_cli.store.names import gguf_models
from jmodels_cli.store.ollama_models import ollama_models
from jmodels_cli.store.resolving import find_source, is_here

# A request rescans unless its model was seen this recently, and its file is unchanged.
FRESH_SECONDS = 2
MOST_DEPTH = 4  # Links between folders may form a loop.

Stamp = tuple[int, ...]


@dataclass(frozen=True)
class Preset:
    """What a name sets for the requests that leave it open."""

    system: str = ""
    think: bool | None = None
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class Listing:
    name: str
    source: str  # It is a MODEL, as commands take it.
    options: LoadOptions
    keep_alive: float
    path: Path  # Its GGUF file, or a folder that is still to be converted.
    watched: Path | None = None  # When this file changes, the model is loaded anew.
    stamp: Stamp = ()
    preset: Preset = field(default_factory=Preset)

    @staticmethod
    def named(name: str, source: str, options: LoadOptions, keep_alive: float) -> "Listing":
        """Downloads the model if need be."""
        path, *_ = find_source(source, overrides=options.override_key)
        return Listing(name, source, options, keep_alive, path)

    @property
    def key(self) -> tuple[str, LoadOptions, Stamp]:
        """Names with the same key share one copy of their model."""
        return self.source, self.options, self.stamp

    def check_here(self) -> None:
        if not is_here(self.source):
            raise JModelsError("it has been deleted; `jmodels pull` downloads it again")

    def open(self) -> GGUFFile:
        self.check_here()
        return self.options.open(self.source)


class Library:
    def __init__(
        self,
        pinned: Sequence[Listing],
        options: LoadOptions,
        keep_alive: float = DEFAULT_KEEP_ALIVE,
        folders: Sequence[Path] = (),
        has_store: bool = False,
    ) -> None:
        """The `pinned` come from the command line and the configuration. `options` and `keep_alive`
        are for those that are found: in the `folders`, and with `has_store` in `jmodels list`."""
        self.pinned = list(pinned)
        self.options = replace(options, may_download=False)
        self.keep_alive = keep_alive
        self.can_grow = bool(folders) or has_store
        self._folders = folders
        self._has_store = has_store
        self._lock = threading.Lock()
        self._glances: dict[tuple[Path, Stamp], Glance | None] = {}
        self._last_scan: tuple[float, list[Listing]] = 0, []

    def pin(self, listings: Sequence[Listing]) -> None:
        """Each takes the place of any that has its name."""
        by_name = {listing.name: listing for listing in (*self.pinned, *listings)}
        self.pinned = list(by_name.values())

    def scan(self) -> list[Listing]:
        """Of two that have one name, the first counts."""
        with self._lock:
            found: dict[str, Listing] = {}
            stored = self._stored() if self._has_store else ()
            for listing in *self.pinned, *self._in_folders(), *stored:
                found.setdefault(listing.name, replace(listing, stamp=_stamp(listing.watched)))
            self._last_scan = time.monotonic(), list(found.values())
            return list(found.values())

    def recent(self, name: object) -> Listing | None:
        """Finds a name without a scan, if the last one still holds for it."""
        when, listings = self._last_scan
        found = called(name, listings) if time.monotonic() - when < FRESH_SECONDS else None
        return found if found and found.stamp == _stamp(found.watched) else None

    def glance(self, path: Path) -> Glance | None:
        key = path, _stamp(path)
        if key not in self._glances:
            self._glances[key] = glance(path)
        return self._glances[key]

    def _found(self, name: str, source: object, path: Path, watched: Path | None) -> Listing:
        return Listing(well_formed(name), str(source), self.options, self.keep_alive, path, watched)

    def _in_folders(self) -> Iterator[Listing]:
        """A file goes by its path within its folder. If that is taken, the folder's name leads."""
        taken = {listing.name: listing.path.absolute() for listing in self.pinned}
        for folder in self._folders:
            for name in _model_files(folder):
                path = folder / name
                if taken.setdefault(name, path) != path:
                    name = f"{folder.name}/{name}"
                if self._is_model(path):
                    yield self._found(name, path, path, path)

    def _is_model(self, path: Path) -> bool:
        was_seen = (path, _stamp(path)) in self._glances
        is_model = self.glance(path) is not None
        if not (is_model or was_seen):
            log_line(f"skipped {path}, which is not a model in the GGUF format")
        return is_model

    def _stored(self) -> Iterator[Listing]:
        try:
            items = library.items()
        except (JModelsError, OSError) as error:  # Another command may be deleting a model.
            log_line(f"the downloads cannot be listed: {error}")
            items = []
        conversions = {item.name: item.paths[0] for item in items if item.kind == "converted"}
        for item in items:
            first = item.paths[0]
            own_file = Path(item.name)  # Packed weights go by the path of their model.
            if item.kind == "gguf":
                yield self._found(item.name, item.name, first, first)
            elif item.kind == "safetensors":
                source = f"{item.name}:{DEFAULT_CONVERT_TYPE}"
                yield self._found(item.name, source, conversions.get(source, first.parent), None)
            elif item.kind == "converted":
                yield self._converted(item)
            elif item.kind == "packed" and own_file.is_absolute() and own_file.is_file():
                yield self._found(own_file.name, own_file, own_file, own_file)
        for model in ollama_models():
            yield self._found(model.name, model.name, model.weights, model.manifest)

    def _converted(self, item: library.Item) -> Listing:
        """A conversion outlives what it was made from."""
        origin = item.model.folder or item.name
        file = item.paths[0]
        name = Path(item.name).name if item.model.folder else item.name
        with suppress(JModelsError):
            if (item.model.folder or item.is_named_model) and is_here(origin):
                return self._found(name, origin, file, None)
        return self._found(name, file, file, None)


def called(name: object, listings: Sequence[Listing]) -> Listing | None:
    """Returns the one that has the name, or else the only one of which it is a shorter form."""
    if not isinstance(name, str):
        return None
    if exact := next((listing for listing in listings if listing.name == name), None):
        return exact
    wanted = name.lower().removesuffix(":latest")
    for forms in _same_name, _short_names:
        if fitting := [listing for listing in listings if wanted in forms(listing)]:
            return fitting[0] if len({listing.key for listing in fitting}) == 1 else None
    return None


def _same_name(listing: Listing) -> Iterable[str]:
    name = listing.name.lower().removesuffix(":latest")
    return name, name.removesuffix(".gguf")


def _short_names(listing: Listing) -> Iterable[str]:
    """A file's name may lack its folders, and a hub name its type."""
    name = listing.name.lower()
    if name.endswith(".gguf"):
        file = name.rpartition("/")[2]
        return file, file.removesuffix(".gguf")
    return (name.partition(":")[0],)


def _model_files(folder: Path) -> list[str]:
    """Leaves out hidden files, projectors, drafters, and all shards but the first."""
    names: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        within = Path(parent).relative_to(folder)
        is_deep = len(within.parts) >= MOST_DEPTH
        folders[:] = [] if is_deep else [name for name in folders if not name.startswith(".")]
        names += ((within / name).as_posix() for name in files if not name.startswith("."))
    spelled = {re.sub(r"(?i)\.gguf$", ".gguf", name): name for name in names}
    models = (spelled[name] for name in gguf_models(list(spelled)) if name in spelled)
    return [name for name in models if os.path.isfile(folder / name)]  # noqa: PTH113


def _stamp(path: Path | None) -> Stamp:
    with suppress(OSError):
        if path:
            about = path.stat()
            return about.st_ino, about.st_size, about.st_mtime_ns
    return ()
