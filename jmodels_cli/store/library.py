"""Lists and deletes what jmodels has downloaded, converted, packed or cached. It also lists
Ollama's models, which it never deletes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from jmodels_cli.errors import JModelsError, did_you_mean
from jmodels_cli.files.parts import shard_names
from jmodels_cli.store import hub_cache, names
from jmodels_cli.store.cache_folder import (
    chat_history_file,
    converted_folder,
    packed_files,
    packed_folder,
    packed_header,
    prompt_cache_entries,
    remove_packed_file,
)
from jmodels_cli.store.conversions import (
    Conversion,
    projector_of,
    remove_conversion,
    stored_conversions,
)
from jmodels_cli.store.ollama_models import OllamaModel, find_ollama_model, ollama_models
from jmodels_cli.system.files import partial_files

PROMPT_CACHE = "prompt-cache"
UNFINISHED = "unfinished-packing"
CHAT_HISTORY = "chat_history"

# These are the receipt, and the records that the hub's client keeps beside the files.
_RECORD = re.compile(
    rf"{re.escape(hub_cache.RECEIPT)}|refs/main|(\.no_exist|trees)/[0-9a-f]{{40}}\b.*"
)


@dataclass(frozen=True)
class Model:
    """What some files belong to."""

    name: str
    quant: str = ""
    folder: str = ""  # A conversion was made from this folder of the user's.


@dataclass(frozen=True)
class Item:
    model: Model
    kind: Literal[
        "gguf",
        "projector",
        "converted",
        "safetensors",
        "incomplete",
        "packed",
        "prompts",
        "history",
        "ollama",
    ]
    paths: list[Path]

    @property
    def name(self) -> str:
        """`rm` takes this name."""
        return f"{self.model.name}:{self.model.quant}" if self.model.quant else self.model.name

    @property
    def is_named_model(self) -> bool:
        """Says whether commands take its name as MODEL. A folder's conversion has no such name."""
        if self.kind in ("gguf", "safetensors", "converted"):
            return not self.model.folder and names.HubName.parse(self.name) is not None
        return self.kind == "ollama"

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in {path.resolve() for path in self.paths})


class Removed(NamedTuple):
    what: str
    freed_bytes: int
    kept_bytes: int  # They stay because something else in the hub's cache uses them.


def items() -> list[Item]:
    """Lists the files that jmodels wrote, and Ollama's models."""
    conversions = stored_conversions()
    ollamas = ollama_models()
    found = [*_converted(conversions), *_packed(conversions, ollamas)]
    for model in ollamas:
        blobs = [path for path in model.layers.values() if path.is_file()]
        found.append(Item(Model(model.name), "ollama", [*blobs, model.manifest]))
    for folder in hub_cache.hub_folder().glob("models--*--*"):
        repository = folder.name.removeprefix("models--").replace("--", "/", 1)
        found += _downloaded(repository)
    if prompts := prompt_cache_entries():
        found.append(Item(Model(PROMPT_CACHE), "prompts", prompts))
    if history := chat_history_file():
        found.append(Item(Model(CHAT_HISTORY), "history", [history]))
    return sorted(found, key=lambda item: (item.name, item.kind))


def model_names() -> list[str]:
    usable = (item for item in items() if item.is_named_model)
    return list(dict.fromkeys(item.name for item in usable))


def remove(name: str, only_packed: bool = False) -> Removed:
    """Deletes the items that have this name."""
    if Path(name).is_dir():
        _record_conversions(Path(name))
    found = [item for item in items() if item.kind != "ollama"]
    ollamas = None if Path(name).exists() else find_ollama_model(name)
    if ollamas and not any(_named_paths(item, name) for item in found):
        name = ollamas.name
    parts = (replace(item, paths=_named_paths(item, name)) for item in found)
    chosen = [item for item in parts if item.paths]
    if only_packed and not (chosen := [item for item in chosen if item.kind == "packed"]):
        raise JModelsError(f"{name} has no packed weights in `jmodels list`")
    if ollamas and not chosen:
        raise JModelsError(f"{name} is Ollama's, which jmodels never deletes; `ollama rm` does")
    if not chosen:
        raise JModelsError(f"{name} {_why_it_stays(name, found)}")
    sizes = {path.resolve(): path.stat().st_size for item in chosen for path in item.paths}
    for item in chosen:
        _delete(item)
    kept = sum(size for path, size in sizes.items() if path.exists())
    what = name
    model_stays = ollamas or Path(name).is_file()
    if only_packed or (model_stays and all(item.kind == "packed" for item in chosen)):
        what = f"the packed weights of {name}"
    elif Path(name).is_dir() and chosen[0].model.folder:
        what = f"the conversions of {name}"
    return Removed(what, sum(sizes.values()) - kept, kept)


def _record_conversions(folder: Path) -> None:
    """Gives a record to those that lack one, if they can be traced to this folder."""
    from jmodels_cli.store.convert.cached import SourceFolder

    with suppress(JModelsError, OSError):
        for conversion in SourceFolder(folder, folder.resolve().name).conversions():
            conversion.save_record()


def _delete(item: Item) -> None:
    blobs = set(map(hub_cache.blob_of, item.paths))
    for path in item.paths:
        if item.kind == "packed":
            remove_packed_file(path)
        elif item.kind == "converted":
            remove_conversion(path)
        else:
            path.unlink(missing_ok=True)
    if item.kind in ("gguf", "projector", "safetensors", "incomplete"):
        _tidy(item.model.name, blobs)


def _why_it_stays(name: str, found: list[Item]) -> str:
    if Path(name).is_dir():
        reason = "is your own folder, which jmodels never deletes, and has no known conversion"
        for item in found:
            if item.model.name == Path(name).resolve().name and not item.model.folder:
                return f"{reason}; {item.name} in `jmodels list` may be of this folder or another"
        return reason
    if Path(name).exists():
        return "is your own file, which jmodels never deletes"
    reason = "is not in `jmodels list`, which shows only what jmodels wrote"
    model = _split(name)[0]
    if folders := sorted({item.name for item in found if Path(item.model.folder).name == model}):
        return f"{reason}; did you mean {' or '.join(folders)}?"
    is_listed = any(item.model.name == model for item in found)
    if not is_listed and names.HubName.parse(name) and hub_cache.stored_blobs(model):
        return f"{reason}; other programs may use its files in {hub_cache.repository_folder(model)}"
    return reason + did_you_mean(name, (item.name for item in found))


def _named_paths(item: Item, name: str) -> list[Path]:
    """Returns those of an item's files that a name stands for."""
    path = Path(name)
    real_path = os.path.realpath(name)
    if item.name in (PROMPT_CACHE, UNFINISHED, CHAT_HISTORY):
        return item.paths if item.name == name else []
    if path.is_dir():  # The user's folder stays, and only its conversions go.
        return item.paths if item.model.folder == real_path else []
    if path.exists():
        packed = packed_files(path.with_name(shard_names(path.name)[0]))
        return [file for file in item.paths if file in packed]
    if item.kind == "packed" and not item.model.quant:  # Its source has gone.
        return item.paths if item.name in (name, str(path.absolute()), real_path) else []
    if name == item.model.name or real_path == item.model.folder:
        return item.paths
    model, quant = _split(name)
    is_folder = Path(model).name != model and os.path.realpath(model) == item.model.folder
    if model != item.model.name and not is_folder:
        return []
    if quant in ("", item.model.quant):
        return item.paths
    return [file for file in item.paths if _has_label(item, file, quant)]


def _has_label(item: Item, file: Path, label: str) -> bool:
    """A label such as BASE-Q8_0 picks one of several models that share a quantization."""
    model = _source_of(file) if item.kind == "packed" else file
    if model is None or item.kind in ("converted", "projector"):
        return False
    return bool(names.pick_named([model.as_posix()], [label]))


def _split(name: str) -> tuple[str, str]:
    """Returns a name's model, and its quantization if it has one."""
    if parsed := names.HubName.parse(name):
        return parsed.repository, parsed.quant or ""
    model, colon, quant = name.rpartition(":")
    return (model, quant.upper()) if colon else (name, "")


def _converted(conversions: list[Conversion]) -> Iterator[Item]:
    by_model = defaultdict(list)
    for conversion in conversions:
        by_model[_converted_model(conversion, conversions)].append(conversion.path)
        if (projector := projector_of(conversion.path)).is_file():
            by_model[_converted_model(conversion, conversions)].append(projector)
    return (Item(model, "converted", paths) for model, paths in by_model.items())


def _converted_model(conversion: Conversion, conversions: list[Conversion]) -> Model:
    """A folder goes by its whole path where its name alone would not tell it from another."""
    folders = {other.folder for other in conversions if other.name == conversion.name}
    name = conversion.folder if conversion.folder and len(folders) > 1 else conversion.name
    return Model(name, conversion.type_name, conversion.folder)


def _packed(conversions: list[Conversion], ollamas: list[OllamaModel]) -> Iterator[Item]:
    """Packed weights go by the name of their model, so that they are deleted with it."""
    by_model = defaultdict(list)
    blobs = {model.weights.resolve(): Model(model.name) for model in reversed(ollamas)}
    for path in packed_files():
        source = _source_of(path)
        if source:
            by_model[blobs.get(source) or _model_of(source, conversions)].append(path)
        else:
            by_model[Model(path.stem)].append(path)
    if parts := partial_files(packed_folder()):
        by_model[Model(UNFINISHED)] = parts
    return (Item(model, "packed", paths) for model, paths in by_model.items())


def _source_of(packed: Path) -> Path | None:
    with suppress(OSError), packed.open("rb") as file:
        if isinstance(source := packed_header(file).get("source"), str) and "\0" not in source:
            return Path(source)
    return None


def _model_of(file: Path, conversions: list[Conversion]) -> Model:
    """A GGUF file of the user's own is named by its path."""
    if file.parent.resolve() == converted_folder().resolve() and (made := Conversion.at(file)):
        return _converted_model(made, conversions)
    hub = hub_cache.hub_folder().resolve()
    within = file.relative_to(hub).as_posix() if file.is_relative_to(hub) else ""
    if match := re.fullmatch(r"models--(.+?)--([^/]+)/snapshots/[^/]+/(.+)", within):
        return Model(f"{match[1]}/{match[2]}", names.quant_of(match[3]))
    return Model(str(file))


def _downloaded(repository: str) -> Iterator[Item]:
    folder = hub_cache.repository_folder(repository)
    ours = hub_cache.own_blobs(repository)
    files, parts = (
        [path for path in _files(folder, pattern) if hub_cache.blob_name(path) in ours]
        for pattern in ("snapshots/**/*", "blobs/*.incomplete")
    )
    by_quant = defaultdict(list)
    for path in files:
        name = Path(*path.relative_to(folder).parts[2:]).as_posix()
        if name.endswith(".gguf") and not names.is_projector(name):
            by_quant[names.quant_of(name)].append(path)
    for quant, paths in by_quant.items():
        yield Item(Model(repository, quant), "gguf", paths)
    if projectors := [path for path in files if names.is_projector(path.name)]:
        yield Item(Model(repository), "projector", projectors)
    if any(path.suffix == ".safetensors" for path in files):
        sources = [path for path in files if path.suffix in (".safetensors", ".json", ".jinja")]
        yield Item(Model(repository), "safetensors", sources)
    if parts:
        yield Item(Model(repository), "incomplete", parts)


def _tidy(repository: str, blobs: set[Path]) -> None:
    """Deletes the blobs that no snapshot links to any more, and the folder once it is empty."""
    folder = hub_cache.repository_folder(repository)
    unused = blobs - set(map(hub_cache.blob_of, _files(folder, "snapshots/**/*")))
    for path in _files(folder, "blobs/*"):
        if Path(os.path.normpath(path)) in unused:
            content = path.resolve()
            path.unlink()
            _release_shared(content)
    paths = sorted(folder.rglob("*"), reverse=True)  # A folder comes after all that it holds.
    files = [path for path in paths if path.is_symlink() or not path.is_dir()]
    if not all(_RECORD.fullmatch(path.relative_to(folder).as_posix()) for path in files):
        hub_cache.remove_from_receipt(repository, set(map(hub_cache.blob_name, unused)))
        return
    for path in *paths, folder:
        with suppress(OSError):
            if path in files:
                path.unlink()
            else:
                path.rmdir()
    hub_cache.remove_note(repository)


def _release_shared(content: Path) -> None:
    """Deletes a file in the store that the hub's client shares between repositories, if no other
    one links to it."""
    hub = hub_cache.hub_folder()
    is_shared = content.parent.parent == (hub / "blobs").resolve()
    if is_shared and all(link.resolve() != content for link in hub.glob("*--*/blobs/*")):
        with suppress(OSError):  # It may belong to another user.
            content.unlink()
            content.with_name(f"{content.name}.refs").unlink()


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if path.is_file())
