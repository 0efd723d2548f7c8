"""The standard Hugging Face cache, as far as jmodels uses it.

Other programs share that cache. A receipt in each repository's folder names the blobs that jmodels
downloaded, one on a line, and only those are ever listed or deleted.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.parts import (
    ENCODER_TYPES,
    MODULES_FILE,
    POOLING_FILE,
    read_json,
    shard_names,
    weight_files,
)
from jmodels_cli.store.cache_folder import cache_folder
from jmodels_cli.store.names import pick_named
from jmodels_cli.system.files import replacing

RECEIPT = ".jmodels-downloads"
_IN_SNAPSHOT = re.compile(r".*/models--[^/]+/(snapshots/.+)")


def hub_folder() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return hub_folder() / f"models--{repository.replace('/', '--')}"


def find(repository: str, quants: Sequence[str], safetensors_only: bool) -> Path | None:
    """Returns a GGUF file or a safetensors folder, if one revision has all of its files here.

    What jmodels downloaded comes first, so a name keeps its file when the owner commits. After that
    comes the revision that other programs use, and then the newest.
    """
    folder = repository_folder(repository)
    ours = own_blobs(repository)
    main = ""
    with suppress(OSError):
        main = (folder / "refs" / "main").read_text().strip()
    found = []
    for snapshot in folder.glob("snapshots/*"):
        if model := _find_in(snapshot, quants, safetensors_only):
            weights = model if model.is_file() else model / weight_files(model)[0]
            is_ours = blob_name(weights) in ours
            age = weights.lstat().st_mtime
            found.append(((model.is_file(), is_ours, snapshot.name == main, age), model))
    return max(found)[1] if found else None


def _find_in(snapshot: Path, quants: Sequence[str], safetensors_only: bool) -> Path | None:
    files = [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()]
    chosen = None if safetensors_only else pick_named(files, quants)
    if chosen and set(shard_names(chosen)) <= set(files):
        return snapshot / chosen
    needed = {"config.json", "tokenizer.json", "tokenizer_config.json", *weight_files(snapshot)}
    # transformers downloads an encoder without the files that say how it is pooled.
    if needed <= set(files) and _is_encoder(snapshot) and not _no_modules(snapshot).exists():
        needed |= {MODULES_FILE, POOLING_FILE}
    return snapshot if needed <= set(files) else None


def _is_encoder(snapshot: Path) -> bool:
    """Says whether it has an encoder that ends in no classifier."""
    with suppress(JModelsError):
        config = read_json(snapshot / "config.json")
        has_head = "Classification" in str(config.get("architectures"))
        return config.get("model_type") in ENCODER_TYPES and not has_head
    return False


def _no_modules(snapshot: Path) -> Path:
    """This is how the hub's client notes that a revision lacks a file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / MODULES_FILE


def note_no_modules(snapshot: Path) -> None:
    with suppress(OSError):
        if _is_encoder(snapshot):
            _no_modules(snapshot).parent.mkdir(parents=True, exist_ok=True)
            _no_modules(snapshot).touch()


def _note_file(repository: str) -> Path:
    return cache_folder() / "names" / repository.replace("/", "--")


def read_note(repository: str) -> str | None:
    """Returns the note of the quantization that a bare name stands for, which saves a request.
    It may lack its line feed. Whatever else has the note's name is a file of the user's."""
    path = _note_file(repository)
    with suppress(OSError, UnicodeError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size < 1024:
            note = path.read_text("utf-8")
            return note if note == note.upper() and "\n" not in note[:-1] else None
    return None


def write_note(repository: str, quant: str) -> None:
    with suppress(JModelsError, OSError):
        if read_note(repository) is not None or not os.path.lexists(_note_file(repository)):
            with replacing(_note_file(repository)) as temporary:
                temporary.write_text(f"{quant}\n", "utf-8")


def remove_note(repository: str) -> None:
    if read_note(repository) is not None:
        _note_file(repository).unlink(missing_ok=True)


def own_blobs(repository: str) -> set[str]:
    """Returns the names of the blobs that jmodels downloaded, whole or in part."""
    folder = repository_folder(repository)
    try:
        names = set((folder / RECEIPT).read_text("utf-8", "replace").splitlines())
    except (FileNotFoundError, NotADirectoryError):
        return set()
    # A receipt may name a file without its revision. That tells which one is ours only if no other
    # revision has a file of that name.
    plain = [path for path in folder.glob("snapshots/*/**/*") if not path.is_symlink()]
    counts = Counter(path.name for path in plain)
    bare = [path for path in plain if path.name in names and counts[path.name] == 1]
    return (names - {path.name for path in bare}) | set(map(blob_name, bare))


def add_to_receipt(repository: str, blob: str) -> None:
    with (repository_folder(repository) / RECEIPT).open("a", encoding="utf-8") as receipt:
        receipt.write(f"{blob}\n")


def remove_from_receipt(repository: str, blobs: set[str]) -> None:
    """Disowns deleted blobs, since another program may download them again."""
    kept = sorted(own_blobs(repository) - blobs)
    with replacing(repository_folder(repository) / RECEIPT) as temporary:
        temporary.write_text("".join(f"{blob}\n" for blob in kept), "utf-8")


def blob_of(path: Path) -> Path:
    """Follows a snapshot's link to the repository's blob. That may be a link in its turn, to a
    store that all repositories share."""
    is_link = path.is_symlink() and path.parent.name != "blobs"
    return Path(os.path.normpath(path.parent / path.readlink())) if is_link else path


def blob_name(path: Path) -> str:
    """In a cache without links, a file goes by its place, which includes its revision."""
    blob = blob_of(path)
    place = _IN_SNAPSHOT.fullmatch(blob.as_posix())
    return place[1] if place else blob.name.removesuffix(".incomplete")


def stored_blobs(repository: str) -> set[str]:
    """Names all that is stored. In a cache without links, the snapshots hold the files."""
    folder = repository_folder(repository)
    return set(map(blob_name, [*folder.glob("blobs/*"), *folder.glob("snapshots/*/**/*")]))
