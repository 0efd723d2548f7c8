"""Hugging Face names: picks the files that `owner/repo[:QUANT]` means, and downloads them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from jmodels_cli.errors import JModelsError, first_line
from jmodels_cli.files.gguf_file import shard_names
from jmodels_cli.files.safetensors import COMPANION_FILES, INDEX_FILE, weight_files
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.store.download import add_to_receipt, choice_file, download, repository_folder
from jmodels_cli.system.files import replacing

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")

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
    """A GGUF file, or a folder with a safetensors model, in the Hugging Face cache."""
    is_default, note = not (name.quant or safetensors_only), choice_file(name.repository)
    snapshot = _cached_snapshot(name.repository)
    with suppress(OSError, UnicodeError):
        quant = note.read_text("utf-8")
        if is_default and quant and snapshot and (path := _find_in(snapshot, [quant], False)):
            return path
    path = _find_or_download(name, snapshot, safetensors_only)
    if is_default and path.is_file():
        _note_choice(name.repository, quant_of(path.name))
    return path


def _note_choice(repository: str, quant: str) -> None:
    with suppress(JModelsError, OSError):
        add_to_receipt(repository)  # A note with no receipt would claim every download.
        with replacing(choice_file(repository)) as temporary:
            temporary.write_text(quant, "utf-8")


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
    """Vision projectors and importance matrices are GGUF files too."""
    return sorted(f for f in files if f.endswith(".gguf") and not re.search(r"mmproj|imatrix\.", f))


def quant_of(file: str) -> str:
    stem = Path(file).stem.upper()
    return str(max(_QUANT.findall(stem) or [stem], key=len))


def pick(models: Sequence[str], quants: Sequence[str]) -> str | None:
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
    files = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
    chosen = None if safetensors_only else pick(gguf_models(files), quants)
    if chosen and set(shard_names(chosen)) <= set(files):
        return snapshot / chosen
    needed = {"config.json", "tokenizer.json", "tokenizer_config.json", *weight_files(snapshot)}
    return snapshot if needed <= set(files) else None


def _download(repository: str, files: Sequence[str]) -> Path:
    """Returns the first file's path."""
    with _explained(repository):
        paths = [download(repository, file) for file in files]
    return paths[0]


@contextmanager
def _explained(repository: str) -> Iterator[None]:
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
    except Exception as error:  # the HTTP library, and so its exceptions, change with the version
        raise JModelsError(
            f"{repository} is not a path, and fetching it from Hugging Face failed: "
            + first_line(error)
        ) from error
