"""A repository on Hugging Face: its files, their first bytes, and their download.

The hub's client would start an interrupted download again from nothing, and does not check what it
gets. So the weights are fetched here, into the blob that it would write. It then finds them there,
and links them into a snapshot.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from jmodels_cli.errors import JModelsError, first_line
from jmodels_cli.reporting import log, progress, shows_progress
from jmodels_cli.store import hub_cache
from jmodels_cli.system.files import lock, open_renamable

RETRY_SECONDS = 0.5, 1, 2, 4, 8
LONGEST_WAIT = 300  # The hub counts requests in windows of this many seconds.
_RATE_LIMIT_RESET = re.compile(r"\bt=(\d+)")
_PASSING_FAILURES = 429, 500, 502, 503, 504, 520, 522, 524, 529
_ETAG = re.compile(r"[\w-]+")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LEAVES_FOLDER = re.compile(r"(^|/)(\.\.)?(/|$)|[\\:]")

T = TypeVar("T")


class HubError(JModelsError):
    """The hub failed or refused, which says nothing about a model."""


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    size: int
    etag: str  # It names the content, and is its SHA-256 if the file is large.


class Repository:
    """One revision of a repository, which is the latest when its first file is looked at."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi

        self.name = name
        self._commit = ""
        self._known: dict[str, RemoteFile] = {}
        listed = self._request(lambda: HfApi().list_repo_files(name))
        self.files = [file for file in listed if not _LEAVES_FOLDER.search(file)]

    @property
    def snapshot(self) -> Path:
        """Returns the folder that its downloads go to. Some file must have been looked at."""
        return hub_cache.repository_folder(self.name) / "snapshots" / self._commit

    def file(self, name: str) -> RemoteFile:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        if name not in self.files:
            raise JModelsError(f"{self.name} lacks the file {name}")
        if name not in self._known:
            url = hf_hub_url(self.name, name, revision=self._commit or None)
            about = self._request(
                lambda: get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            )
            commit = about.commit_hash or ""
            etag = about.etag or ""
            if not (_COMMIT.fullmatch(commit) and _ETAG.fullmatch(etag)) or about.size is None:
                raise HubError(f"the hub does not give the revision, hash and size of {name}")
            self._commit = self._commit or commit
            url = hf_hub_url(self.name, name, revision=self._commit)
            self._known[name] = RemoteFile(name, url, about.size, etag)
        return self._known[name]

    def read_start(self, name: str, target: Path, length: int) -> None:
        """Extends `target` to a file's first `length` bytes, or to all of it if it is shorter."""
        remote = self.file(name)
        target.touch()
        if (length := min(length, remote.size)) > target.stat().st_size:
            self._request(lambda: _read_range(remote.url, target, length))

    def bytes_missing(self, names: Sequence[str]) -> int:
        """Returns what is left to download of some files."""
        missing = 0
        for remote in map(self.file, names):
            blob, part = self._blob_paths(remote)
            places = self.snapshot / remote.name, blob, part
            here = next((path.stat().st_size for path in places if path.exists()), 0)
            missing += max(0, remote.size - here)
        return missing

    def download(self, names: Sequence[str]) -> Path:
        """Downloads the files, and returns the path of the first."""
        from huggingface_hub.utils.tqdm import disable_progress_bars

        if not shows_progress():
            disable_progress_bars()
        paths = [self._download_file(self.file(name)) for name in names]
        # Moving it would hide from other programs the files that they have of an earlier revision.
        reference = hub_cache.repository_folder(self.name) / "refs" / "main"
        with suppress(OSError):
            reference.parent.mkdir(exist_ok=True)
            with reference.open("x") as file:
                file.write(self._commit)
        return paths[0]

    def _download_file(self, remote: RemoteFile) -> Path:
        from huggingface_hub import constants, hf_hub_download

        there = hub_cache.stored_blobs(self.name)
        is_large = _SHA256.fullmatch(remote.etag) or remote.name.endswith((".gguf", ".safetensors"))
        # A file past the limit comes only through Xet, which checks each chunk itself.
        if is_large and 0 < remote.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            self._request(lambda: self._fetch_blob(remote))
        path = Path(
            self._request(lambda: hf_hub_download(self.name, remote.name, revision=self._commit))
        )
        if hub_cache.blob_name(path) not in there:
            hub_cache.add_to_receipt(self.name, hub_cache.blob_name(path))
        return path

    def _blob_paths(self, remote: RemoteFile) -> tuple[Path, Path]:
        """The tag names the content, so a part of another version is never continued."""
        blob = hub_cache.repository_folder(self.name) / "blobs" / remote.etag
        return blob, blob.with_name(f"{remote.etag}.incomplete")

    def _fetch_blob(self, remote: RemoteFile) -> None:
        """Downloads a file's content, going on from where an earlier process stopped."""
        from huggingface_hub.file_download import are_symlinks_supported

        blob, part = self._blob_paths(remote)
        placed = self.snapshot / remote.name
        if blob.exists() or placed.exists():
            return
        blob.parent.mkdir(parents=True, exist_ok=True)
        # Where it can make no links, the client would copy the blob, and take twice the space.
        final = blob if are_symlinks_supported(blob.parent.parent) else placed
        with open_renamable(part, "a+b") as target:
            lock(target, wait=True)
            if final.exists():  # Another process finished it while we waited.
                part.unlink(missing_ok=True)
                return
            hub_cache.add_to_receipt(self.name, remote.etag)
            # The wrong bytes may be an earlier process's, so a continued file gets a second try.
            for _ in range(2 if target.seek(0, os.SEEK_END) else 1):
                if _complete(remote, target):
                    os.fsync(target.fileno())
                    final.parent.mkdir(parents=True, exist_ok=True)
                    if final != blob:
                        hub_cache.add_to_receipt(self.name, hub_cache.blob_name(final))
                    part.replace(final)
                    return
                target.truncate(0)
            part.unlink()
        raise HubError(
            f"the download of {remote.name} does not match the hub's SHA-256, and was deleted; "
            "try again"
        )

    def _request(self, call: Callable[[], T]) -> T:
        """Tries again while the hub is busy, and turns any failure into one line."""
        with _explained(self.name):
            for seconds in RETRY_SECONDS:
                try:
                    return call()
                except Exception as error:
                    if (wait := _wait_after(error, seconds)) is None:
                        raise
                    if wait > 2:
                        log.warning("the hub is busy; trying again in %d seconds", wait)
                    time.sleep(wait)
            return call()


def _wait_after(error: BaseException, seconds: float) -> float | None:
    """Returns how long to wait, or None if the failure will not pass."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if response is None:
        return seconds if _is_timeout(error) else None
    if response.status_code not in _PASSING_FAILURES:
        return None
    asked = response.headers.get("Retry-After", "")
    if response.status_code == 429 and not asked.isdecimal():
        resets = _RATE_LIMIT_RESET.search(response.headers.get("RateLimit", ""))
        asked = resets[1] if resets else ""
    return min(int(asked[:9]), LONGEST_WAIT) if asked.isdecimal() else seconds


def _is_timeout(error: BaseException | None) -> bool:
    """It goes by name, since the client's HTTP library changes with its version. A hub that never
    took the connection is out of reach, and not busy."""
    if error is None:
        return False
    return type(error).__name__ == "ReadTimeout" or _is_timeout(error.__cause__)


def _complete(remote: RemoteFile, target: BinaryIO) -> bool:
    """Downloads the rest of a file, and says whether the whole is right."""
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if (done := target.seek(0, os.SEEK_END)) > remote.size:
        return False
    sizes: dict[str, Any] = {"resume_size": done, "expected_size": remote.size}
    http_get(
        remote.url, target, headers=build_hf_headers(), displayed_filename=remote.name, **sizes
    )
    target.flush()
    if not _SHA256.fullmatch(remote.etag):
        return True
    target.seek(0)
    digest = hashlib.sha256()
    with progress("checking", remote.size, "B") as advance:
        while block := target.read(1 << 20):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest() == remote.etag


def _read_range(url: str, target: Path, length: int) -> None:
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    session: Any = get_session()
    with target.open("ab") as file:
        headers = build_hf_headers() | {"Range": f"bytes={file.tell()}-{length - 1}"}
        options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        # Before version 1, the client was built on requests, and since then on httpx.
        is_httpx = callable(session.stream)
        with (
            session.stream("GET", url, follow_redirects=True, **options)
            if is_httpx
            else session.get(url, stream=True, **options)
        ) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:  # A mirror may send the whole file instead.
                file.seek(file.truncate(0))
            for block in (response.iter_bytes if is_httpx else response.iter_content)(1 << 16):
                file.write(block[: length - file.tell()])
                if file.tell() == length:
                    return
    raise OSError("the connection ended early")


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    """Turns a failure of the hub's client into one line."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except JModelsError:
        raise
    except GatedRepoError:
        raise HubError(
            f"{repository} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from None
    except RepositoryNotFoundError:
        raise HubError(
            f"{repository} is neither a path nor a Hugging Face repository that you can read"
        ) from None
    except Exception as error:  # The client's HTTP library changes with its version.
        raise HubError(
            f"{repository} is not a path, and fetching it from Hugging Face failed: "
            + first_line(error)
        ) from error
