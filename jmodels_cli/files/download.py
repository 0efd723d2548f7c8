"""Downloads into the standard Hugging Face cache, going on from where an earlier process stopped.

The hub's client starts again from nothing in each process. So the weights are fetched here, into
the blob that it would write, and it then finds them there and links them into a snapshot.
"""

import fcntl
import os
import re
from pathlib import Path

from jmodels_cli.reporting import shows_progress

_ETAG = re.compile(r"[\w-]+")


def hub_folder() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def repository_folder(repository: str) -> Path:
    return hub_folder() / f"models--{repository.replace('/', '--')}"


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not shows_progress():
        disable_progress_bars()
    if file.endswith((".gguf", ".safetensors")):
        _fetch_blob(repository, file)
    return Path(hf_hub_download(repository, file))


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
        fcntl.flock(target, fcntl.LOCK_EX)
        if blob.exists():
            part.unlink(missing_ok=True)
            return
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
