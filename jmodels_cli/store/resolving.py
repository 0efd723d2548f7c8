"""Finds the file that a model's name stands for, and downloads it only if it can be used."""

import os
from pathlib import Path
from typing import Literal

from jmodels_cli.architectures import build_network, is_draft_head
from jmodels_cli.architectures.layers.network import Network, require_task
from jmodels_cli.engine.weights import DEFAULT_NUMERICS, Numerics
from jmodels_cli.errors import JModelsError, mebibytes
from jmodels_cli.files.adapters import Adapter
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.overrides import NO_OVERRIDES, Overrides
from jmodels_cli.options import CONVERT_TYPES, DEFAULT_CONVERT_TYPE
from jmodels_cli.reporting import log
from jmodels_cli.store import hub_cache
from jmodels_cli.store.cache_folder import converted_folder, packed_folder
from jmodels_cli.store.hub import HubError, Repository
from jmodels_cli.store.names import DEFAULT_QUANTS, HubName
from jmodels_cli.store.offers import Offer, SafetensorsOffer, choose
from jmodels_cli.store.ollama_models import OllamaModel, find_ollama_model
from jmodels_cli.system.files import free_space
from jmodels_cli.system.resources import free_memory
from jmodels_cli.tokenizer import Tokenizer

ModelName = str | os.PathLike[str]
Purpose = Literal["run", "draft", "pull", "convert", "tokenize"]


def open_model(
    model: ModelName,
    purpose: Purpose = "run",
    task: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> GGUFFile:
    """Opens a model, which is first downloaded and converted if need be."""
    if ollamas := _from_ollama(model):
        return ollamas.open(overrides)
    path, name, quant = find_source(model, purpose, task, overrides)
    if path.is_dir():
        from jmodels_cli.store.convert.cached import converted

        path = converted(path, quant or DEFAULT_CONVERT_TYPE, name)
    return GGUFFile(path, overrides)


def find_source(
    model: ModelName,
    purpose: Purpose = "run",
    task: str | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> tuple[Path, str, str | None]:
    """Returns a file or folder, the model's name, and the quantization that was asked for."""
    if isinstance(name := parse_name(model), Path):
        return name, name.resolve().name, None
    return _fetch(name, purpose, task, overrides), name.repository, name.quant


def parse_name(model: ModelName) -> Path | HubName:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise JModelsError(f"a model is a path or a Hugging Face name, not {model!r}")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises on an unknown ~user)
    if os.path.exists(path):  # noqa: PTH110 (pathlib raises on a name that is too long)
        return path
    if ollamas := _from_ollama(model):
        return ollamas.weights
    if isinstance(model, str) and (name := HubName.parse(model)):
        return name
    advice = _guess(model) or "; name a GGUF file, a model's folder or owner/repo on Hugging Face"
    raise JModelsError(f"{path} does not exist{advice}")


def is_here(model: ModelName) -> bool:
    name = parse_name(model)
    return isinstance(name, Path) or find_pulled(name) is not None


def _from_ollama(model: ModelName) -> OllamaModel | None:
    """A path comes first, and then a download of our own."""
    if not isinstance(model, str) or os.path.exists(os.path.expanduser(model)):  # noqa: PTH110, PTH111
        return None
    found = find_ollama_model(model)
    name = found and HubName.parse(model)
    return None if name and find_pulled(name) else found


def open_repository(name: HubName) -> Repository:
    try:
        return Repository(name.repository)
    except HubError as error:
        raise HubError(str(error).removesuffix(".") + _guess(name.repository)) from None


def _guess(model: ModelName) -> str:
    from jmodels_cli.store.suggestions import suggestion

    meant = suggestion(os.fspath(model))
    return f"; did you mean {meant}?" if meant and meant != model else ""


def find_pulled(name: HubName, safetensors_only: bool = False) -> Path | None:
    """Returns what a name stands for, if no request is needed to tell."""
    noted = "" if name.quant else (hub_cache.read_note(name.repository) or "").removesuffix("\n")
    for quant in filter(None, [noted, name.quant or DEFAULT_QUANTS[0]]):
        path = hub_cache.find(name.repository, [quant], safetensors_only)
        if path and (path.is_file() or name.quant in (None, *CONVERT_TYPES)):
            return path
    return None


def check_usable(
    file: GGUFFile,
    numerics: Numerics = DEFAULT_NUMERICS,
    ctx_size: int | None = None,
    adapter: Adapter | None = None,
) -> Network:
    """Refuses a model that would not load, and else lays it out."""
    network = build_network(file, numerics, ctx_size, adapter=adapter)
    network.check_tokenizer(Tokenizer(file.metadata))
    return network


def _fetch(name: HubName, purpose: Purpose, task: str | None, overrides: Overrides) -> Path:
    """Returns a GGUF file, or a folder with a safetensors model, in the Hugging Face cache."""
    safetensors_only = purpose == "convert"
    if path := find_pulled(name, safetensors_only):
        return path
    try:
        repository = open_repository(name)
    except HubError:
        if not name.quant and (
            path := hub_cache.find(name.repository, DEFAULT_QUANTS, safetensors_only)
        ):
            return path
        raise
    offer = choose(repository, name.quant, safetensors_only)
    # An earlier revision of the file may be here, under the name with its quantization.
    if not (path := find_pulled(HubName(name.repository, offer.label), safetensors_only)):
        _check_offer(offer, purpose, task, overrides)
        path = offer.download()
    if not name.quant and path.is_file():
        hub_cache.write_note(name.repository, offer.label)
    return path


def _check_offer(offer: Offer, purpose: Purpose, task: str | None, overrides: Overrides) -> None:
    name = f"{offer.repository.name}:{offer.label}"
    preview = offer.preview.with_overrides(overrides)
    needed = 0
    try:
        if purpose == "tokenize":
            Tokenizer(preview.metadata)
        elif purpose == "run" or not is_draft_head(preview):
            network = check_usable(preview)
            require_task(network.tasks, task)
            needed = network.weights.size
    except JModelsError as error:
        raise JModelsError(f"{name} was not downloaded: {error}") from None

    writes = {hub_cache.hub_folder(): offer.repository.bytes_missing(offer.files)}
    if isinstance(offer, SafetensorsOffer) and purpose != "convert":
        writes[converted_folder()] = preview.size
    is_too_large = needed > (free := free_memory())
    # A file may be pulled for later, or for another machine.
    if is_too_large and purpose in ("run", "draft"):
        writes[packed_folder()] = needed
    check_space(name, writes)
    if is_too_large and purpose != "convert":
        log.warning(
            "%s needs %s of memory, and %s is available, so it will run from the disk; "
            "`jmodels info %s` shows what fits",
            name,
            mebibytes(needed),
            mebibytes(free),
            offer.repository.name,
        )


def check_space(name: str, writes: dict[Path, int]) -> None:
    disks = {folder: free_space(folder) for folder in writes}
    for folder, (disk, free) in disks.items():
        if (needed := sum(writes[other] for other in disks if disks[other][0] == disk)) > free:
            raise JModelsError(
                f"{name} needs {mebibytes(needed)} of disk space, "
                f"and {folder} has {mebibytes(free)}"
            )
