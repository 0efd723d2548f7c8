"""Picks the files that `owner/repo[:QUANT]` means, and downloads them from Hugging Face.

They go into the standard Hugging Face cache. The hub's client would start an interrupted download
again from nothing, so the weights are fetched here, into the blob that it would write. It then
finds them there, and links them into a snapshot.

Other programs share that cache. A receipt in each repository's folder names the blobs that jmodels
downloaded, one on a line, and only those are ever listed or deleted.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from jmodels_cli.errors import JModelsError, first_line
from jmodels_cli.files.gguf_file import shard_names
from jmodels_cli.files.safetensors import COMPANION_FILES, INDEX_FILE, weight_files
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.reporting import shows_progress
from jmodels_cli.system.files import cache_folder, lock, replacing

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
RECEIPT = ".jmodels-downloads"

_ETAG = re.compile(r"[\w-]+")
_NAME = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_QUANT = re.compile(r"(?<![A-Z0-9])(?:[IT]?Q\d(?:_[A-Z0-9]{1,2}(?![A-Z0-9]))+|B?F16|F32|MXFP4)")


@dataclass(frozen=True)
class HubName:
    repository: str
    quant: str | None

    @staticmethod
    def parse(name: str) -> "HubName | None":
        match = _NAME.fullmatch(name)
        # `models/a.gguf` is a mistyped path far more often than a repository.
        if not match or name.endswith(".gguf"):
            return None
        return HubName(match[1], match[2] and match[2].upper())


def fetch(name: HubName, safetensors_only: bool = False) -> Path:
    """Returns a GGUF file, or a folder with a safetensors model, in the Hugging Face cache."""
    is_default, snapshot = not (name.quant or safetensors_only), _cached_snapshot(name.repository)
    noted = (_read_note(name.repository) or "").removesuffix("\n")
    if is_default and noted and snapshot and (path := _find_in(snapshot, [noted], False)):
        return path
    path = _find_or_download(name, snapshot, safetensors_only)
    if is_default and path.is_file():
        _write_note(name.repository, quant_of(path.name))
    return path


def _find_or_download(name: HubName, cached: Path | None, safetensors_only: bool) -> Path:
    convertible = name.quant in (None, *CONVERT_TYPES)
    path = cached and _find_in(cached, [name.quant or DEFAULT_QUANTS[0]], safetensors_only)
    if path and (convertible or path.is_file()):
        return path

    from huggingface_hub import HfApi

    try:
        with _explained(name.repository):
            files = HfApi().list_repo_files(name.repository)
    except JModelsError:
        if (
            cached
            and not name.quant
            and (path := _find_in(cached, DEFAULT_QUANTS, safetensors_only))
        ):
            return path
        raise

    models = [] if safetensors_only else gguf_models(files)
    if chosen := pick(models, [name.quant] if name.quant else DEFAULT_QUANTS):
        return _download(name.repository, shard_names(chosen))
    if "config.json" in files and (INDEX_FILE in files or "model.safetensors" in files):
        if not convertible:
            raise JModelsError(
                f"{name.repository} has no {name.quant} file, and its safetensors convert only to "
                + ", ".join(CONVERT_TYPES)
            )
        # The weights come last, so a snapshot that has them has everything.
        folder = _download(name.repository, [f for f in COMPANION_FILES if f in files]).parent
        _download(name.repository, weight_files(folder))
        return folder
    if not models:
        kinds = "safetensors" if safetensors_only else "GGUF or safetensors"
        raise JModelsError(f"{name.repository} holds no {kinds} model")
    if not name.quant and len(models) == len(shard_names(models[0])):
        return _download(name.repository, shard_names(models[0]))
    wanted = name.quant or " or ".join(DEFAULT_QUANTS)
    offered = ", ".join(sorted({quant_of(model) for model in models}))
    raise JModelsError(
        f"{name.repository} has no {wanted} file; add one of these after a colon: {offered}"
    )


def gguf_models(files: Sequence[str]) -> list[str]:
    """Returns the GGUF files that are models, and not projectors or importance matrices."""
    return sorted(f for f in files if f.endswith(".gguf") and not re.search(r"mmproj|imatrix\.", f))


def quant_of(file: str) -> str:
    """Returns the quantization in a file's name, or else its whole stem, in capitals."""
    stem = Path(file).stem.upper()
    return str(max(_QUANT.findall(stem) or [stem], key=len))


def pick(models: Sequence[str], quants: Sequence[str]) -> str | None:
    """Returns the file for the first of the quantizations that has one."""
    for quant in quants:
        # A label may carry a publisher's prefix, as in UD-Q4_K_XL, or be the file's whole name.
        label = re.compile(rf"(?:^|[-./]){re.escape(quant)}(?:-\d+-OF-\d+)?\.GGUF$")
        if matches := [m for m in models if quant_of(m) == quant or label.search(m.upper())]:
            return min(matches, key=len)
    return None


def _cached_snapshot(repository: str) -> Path | None:
    folder = repository_folder(repository)
    reference = folder / "refs" / "main"
    return folder / "snapshots" / reference.read_text().strip() if reference.is_file() else None


def _find_in(snapshot: Path, quants: Sequence[str], safetensors_only: bool) -> Path | None:
    """Returns a model in the snapshot, if all of its files are there."""
    files = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
    chosen = None if safetensors_only else pick(gguf_models(files), quants)
    if chosen and set(shard_names(chosen)) <= set(files):
        return snapshot / chosen
    needed = {"config.json", "tokenizer.json", "tokenizer_config.json", *weight_files(snapshot)}
    return snapshot if needed <= set(files) else None


def _download(repository: str, files: Sequence[str]) -> Path:
    """Downloads the files, and returns the path of the first."""
    with _explained(repository):
        paths = [_download_file(repository, file) for file in files]
    return paths[0]


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    """Turns a failure of the hub's client into one line."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except GatedRepoError:
        raise JModelsError(
            f"{repository} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from None
    except RepositoryNotFoundError:
        raise JModelsError(
            f"{repository} is neither a path nor a Hugging Face repository that you can read"
        ) from None
    except Exception as error:  # The client's HTTP library changes with its version.
        raise JModelsError(
            f"{repository} is not a path, and fetching it from Hugging Face failed: "
            + first_line(error)
        ) from error


def hub_folder() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return hub_folder() / f"models--{repository.replace('/', '--')}"


def _note_file(repository: str) -> Path:
    return cache_folder() / "names" / repository.replace("/", "--")


def _read_note(repository: str) -> str | None:
    """Returns the note of the quantization that a bare name stands for, which saves a request.
    Whatever else has the note's name is a file of the user's."""
    path = _note_file(repository)
    with suppress(OSError, UnicodeError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size < 1024:
            note = path.read_text("utf-8")
            return note if note == note.upper() and "\n" not in note[:-1] else None
    return None


def _write_note(repository: str, quant: str) -> None:
    with suppress(JModelsError, OSError):
        if _read_note(repository) is not None or not os.path.lexists(_note_file(repository)):
            _add_to_receipt(repository)
            with replacing(_note_file(repository)) as temporary:
                temporary.write_text(f"{quant}\n", "utf-8")


def remove_note(repository: str) -> None:
    if _read_note(repository) is not None:
        _note_file(repository).unlink(missing_ok=True)


def own_blobs(repository: str) -> set[str]:
    """Returns the names of the blobs that jmodels downloaded, whole or in part."""
    folder = repository_folder(repository)
    with suppress(FileNotFoundError, NotADirectoryError):
        return set((folder / RECEIPT).read_text("utf-8", "replace").splitlines())
    # Version 0.1.0 kept no receipt. It marked each repository that it downloaded from with a note,
    # which unlike ours has no line feed.
    note = _read_note(repository)
    return (
        set()
        if note is None or note.endswith("\n")
        else {blob_name(p) for p in folder.glob("blobs/*")}
    )


def _add_to_receipt(repository: str, *blobs: str) -> None:
    path = repository_folder(repository) / RECEIPT
    if blobs := blobs if path.exists() else (*own_blobs(repository), *blobs):
        with path.open("a", encoding="utf-8") as receipt:
            receipt.writelines(f"{blob}\n" for blob in blobs)


def remove_from_receipt(repository: str, blobs: set[str]) -> None:
    """Disowns deleted blobs, since another program may download them again."""
    kept = sorted(own_blobs(repository) - blobs)
    with replacing(repository_folder(repository) / RECEIPT) as temporary:
        temporary.write_text("".join(f"{blob}\n" for blob in kept), "utf-8")


def blob_name(path: Path) -> str:
    return path.resolve().name.removesuffix(".incomplete")


def _blobs(repository: str) -> set[str]:
    """Names all that is stored. In a cache without links, the snapshots hold the files."""
    folder = repository_folder(repository)
    return set(map(blob_name, [*folder.glob("blobs/*"), *folder.glob("snapshots/*/**/*")]))


def _download_file(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not shows_progress():
        disable_progress_bars()
    there = _blobs(repository)
    if file.endswith((".gguf", ".safetensors")):
        _fetch_blob(repository, file)
    path = Path(hf_hub_download(repository, file))
    if blob_name(path) not in there:
        _add_to_receipt(repository, blob_name(path))
    return path


def _fetch_blob(repository: str, file: str) -> None:
    """Downloads a file's content, going on from where an earlier process stopped."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repository, file)
    about = get_hf_file_metadata(url)
    plain = about.size and about.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
    if not (plain and about.etag and _ETAG.fullmatch(about.etag)):
        return
    # The tag names the content, so a part of another version of the file is never continued.
    blob = repository_folder(repository) / "blobs" / about.etag
    part = blob.with_name(f"{about.etag}.incomplete")
    if blob.exists():
        return
    blob.parent.mkdir(parents=True, exist_ok=True)
    with part.open("ab") as target:
        lock(target, wait=True)
        if blob.exists():  # Another process finished it while we waited.
            part.unlink(missing_ok=True)
            return
        _add_to_receipt(repository, about.etag)
        if (done := target.seek(0, 2)) > (about.size or 0):
            done = target.seek(target.truncate(0))
        http_get(
            url,
            target,
            headers=build_hf_headers(),
            displayed_filename=file,
            resume_size=done,
            expected_size=about.size,
        )
        target.flush()
        os.fsync(target.fileno())
        part.replace(blob)
