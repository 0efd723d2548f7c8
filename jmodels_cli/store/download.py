"""Downloads into the standard Hugging Face cache, going on from where an earlier process stopped.

The hub's client starts again from nothing in each process. So the weights are fetched here, into
the blob that it would write, and it then finds them there and links them into a snapshot.

Other programs share that cache. A receipt in each repository's folder names the blobs that jmodels
downloaded, one on a line, and only those are ever listed or deleted.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from jmodels_cli.reporting import shows_progress
from jmodels_cli.system.files import cache_folder, lock

RECEIPT = ".jmodels-downloads"

_ETAG = re.compile(r"[\w-]+")


def hub_folder() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return hub_folder() / f"models--{repository.replace('/', '--')}"


def choice_file(repository: str) -> Path:
    """Names the note with the quantization that the bare name stands for, which saves a request."""
    return cache_folder() / "names" / repository.replace("/", "--")


def own_blobs(repository: str) -> set[str]:
    """Returns the names of the blobs that jmodels downloaded, whole or in part."""
    folder = repository_folder(repository)
    with suppress(FileNotFoundError):
        return set((folder / RECEIPT).read_text("utf-8", "replace").splitlines())
    # Version 0.1.0 kept no receipt, only a note for each repository that it downloaded from.
    return _blobs(repository) if choice_file(repository).exists() else set()


def add_to_receipt(repository: str, *blobs: str) -> None:
    path = repository_folder(repository) / RECEIPT
    inherited = () if path.exists() else own_blobs(repository)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as receipt:
        receipt.writelines(f"{blob}\n" for blob in (*inherited, *blobs))


def blob_name(path: Path) -> str:
    return path.resolve().name.removesuffix(".incomplete")


def _blobs(repository: str) -> set[str]:
    return set(map(blob_name, repository_folder(repository).glob("blobs/*")))


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not shows_progress():
        disable_progress_bars()
    there = _blobs(repository)
    if file.endswith((".gguf", ".safetensors")):
        _fetch_blob(repository, file)
    path = Path(hf_hub_download(repository, file))
    if blob_name(path) not in there:
        add_to_receipt(repository, blob_name(path))
    return path


def _fetch_blob(repository: str, file: str) -> None:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repository, file)
    about = get_hf_file_metadata(url)
    plain = about.size and about.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
    if not (plain and about.etag and _ETAG.fullmatch(about.etag)):
        return
    # The tag names the content, so the start of another version is never continued.
    blob = repository_folder(repository) / "blobs" / about.etag
    part = blob.with_name(f"{about.etag}.incomplete")
    blob.parent.mkdir(parents=True, exist_ok=True)
    with part.open("ab") as target:
        lock(target, wait=True)
        if blob.exists():
            part.unlink(missing_ok=True)
            return
        add_to_receipt(repository, about.etag)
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
