"""Lists and deletes what jmodels has downloaded, converted, packed or cached."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jmodels_cli.errors import JModelsError, did_you_mean
from jmodels_cli.files.parts import shard_names
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.store import hub_cache, names
from jmodels_cli.store.cache_folder import (
    converted_folder,
    packed_files,
    packed_folder,
    packed_header,
    prompt_cache_entries,
    stamp_of,
)
from jmodels_cli.system.files import own_files, partial_files

PROMPT_CACHE = "prompt-cache"
UNFINISHED = "unfinished-packing"

_CONVERTED = re.compile(rf"(.+)-[0-9a-f]{{16}}-({'|'.join(CONVERT_TYPES)})\.gguf")
# These are the receipt, and the records that the hub's client keeps beside the files.
_RECORD = re.compile(
    rf"{re.escape(hub_cache.RECEIPT)}|refs/main|(\.no_exist|trees)/[0-9a-f]{{40}}\b.*"
)


@dataclass(frozen=True)
class Item:
    name: str  # `rm` takes this name.
    kind: Literal["gguf", "converted", "safetensors", "incomplete", "packed", "prompts"]
    paths: list[Path]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in {path.resolve() for path in self.paths})


def items() -> list[Item]:
    """Lists the files that jmodels wrote, and no others."""
    found = [*_converted(), *_packed()]
    for folder in hub_cache.hub_folder().glob("models--*--*"):
        repository = folder.name.removeprefix("models--").replace("--", "/", 1)
        found += _downloaded(repository)
    if prompts := prompt_cache_entries():
        found.append(Item(PROMPT_CACHE, "prompts", prompts))
    return sorted(found, key=lambda item: (item.name, item.kind))


def model_names() -> list[str]:
    """Returns the listed names that commands take as MODEL. A folder's conversion has none."""
    usable = (item.name for item in items() if item.kind in ("gguf", "safetensors", "converted"))
    return [name for name in dict.fromkeys(usable) if names.HubName.parse(name)]


def remove(name: str, only_packed: bool = False) -> tuple[int, int]:
    """Deletes the items that have this name. It returns the bytes that were freed, and those that
    stay because something else in the hub's cache uses them."""
    chosen = [item for item in items() if _is_named(item, name)]
    if only_packed and not (chosen := [item for item in chosen if item.kind == "packed"]):
        raise JModelsError(f"{name} has no packed weights in `jmodels list`")
    if not chosen:
        reason = (
            "is your own file, which jmodels never deletes"
            if Path(name).exists()
            else "is not in `jmodels list`, which shows only what jmodels wrote"
            + did_you_mean(name, (item.name for item in items()))
        )
        raise JModelsError(f"{name} {reason}")
    sizes = {path.resolve(): path.stat().st_size for item in chosen for path in item.paths}
    for item in chosen:
        blobs = set(map(hub_cache.blob_of, item.paths))
        for path in item.paths:
            path.unlink(missing_ok=True)
            if item.kind == "packed":
                stamp_of(path).unlink(missing_ok=True)
                path.with_suffix(".lock").unlink(missing_ok=True)
        if item.kind in ("gguf", "safetensors", "incomplete"):
            _tidy(item.name.partition(":")[0], blobs)
    kept = sum(size for path, size in sizes.items() if path.exists())
    return sum(sizes.values()) - kept, kept


def _is_named(item: Item, name: str) -> bool:
    if Path(name).is_dir():  # The user's folder stays, and only its conversions go.
        is_made = item.kind in ("converted", "packed")
        return is_made and item.name.partition(":")[0] == Path(name).resolve().name
    if Path(name).exists():
        first_shard = Path(name).with_name(shard_names(Path(name).name)[0])
        return bool({*item.paths} & {*packed_files(first_shard)})
    if item.kind == "packed" and Path(item.name).is_absolute():
        return Path(item.name) == Path(name).absolute()  # Its source has gone.
    parsed = names.HubName.parse(name)
    owner, _, quant = name.partition(":")
    owner, quant = parsed.repository if parsed else owner, quant.upper()
    if item.name.partition(":")[0] != owner:
        return False
    sources = map(_source_of, item.paths) if item.kind == "packed" else item.paths
    files = [path.as_posix() for path in sources if path]
    by_label = item.kind in ("gguf", "packed") and names.pick_named(files, [quant])
    return not quant or item.name == f"{owner}:{quant}" or bool(by_label)


def _converted() -> Iterator[Item]:
    by_name = defaultdict(list)
    for path in own_files(converted_folder(), _CONVERTED.pattern):
        by_name[_name_of(path)].append(path)
    return (Item(name, "converted", paths) for name, paths in by_name.items())


def _packed() -> Iterator[Item]:
    """Packed weights go by the name of their model, so that they are deleted with it."""
    by_name = defaultdict(list)
    for path in packed_files():
        by_name[_name_of(source) if (source := _source_of(path)) else path.stem].append(path)
    if parts := partial_files(packed_folder()):
        by_name[UNFINISHED] = parts
    return (Item(name, "packed", paths) for name, paths in by_name.items())


def _source_of(packed: Path) -> Path | None:
    with suppress(OSError), packed.open("rb") as file:
        if isinstance(source := packed_header(file).get("source"), str) and "\0" not in source:
            return Path(source)
    return None


def _name_of(file: Path) -> str:
    """Returns the name of a GGUF file, which for one of the user's own is its path."""
    folder, hub = file.parent.resolve(), hub_cache.hub_folder().resolve()
    if folder == converted_folder().resolve() and (match := _CONVERTED.fullmatch(file.name)):
        return f"{match[1].replace('--', '/', 1)}:{match[2]}"
    within = file.relative_to(hub).as_posix() if file.is_relative_to(hub) else ""
    if match := re.fullmatch(r"models--(.+?)--([^/]+)/snapshots/[^/]+/(.+)", within):
        return f"{match[1]}/{match[2]}:{names.quant_of(match[3])}"
    return str(file)


def _downloaded(repository: str) -> Iterator[Item]:
    folder, ours = hub_cache.repository_folder(repository), hub_cache.own_blobs(repository)
    files, parts = (
        [path for path in _files(folder, pattern) if hub_cache.blob_name(path) in ours]
        for pattern in ("snapshots/**/*", "blobs/*.incomplete")
    )
    by_quant = defaultdict(list)
    for path in files:
        name = Path(*path.relative_to(folder).parts[2:]).as_posix()
        if name.endswith(".gguf"):
            by_quant[names.quant_of(name)].append(path)
    yield from (Item(f"{repository}:{quant}", "gguf", paths) for quant, paths in by_quant.items())
    if any(path.suffix == ".safetensors" for path in files):
        sources = [path for path in files if path.suffix in (".safetensors", ".json", ".jinja")]
        yield Item(repository, "safetensors", sources)
    if parts:
        yield Item(repository, "incomplete", parts)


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
            path.unlink() if path in files else path.rmdir()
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
