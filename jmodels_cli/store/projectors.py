"""Finds a model's projector: in its file, beside it, in its repository, or by converting it."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from jmodels_cli.errors import JModelsError
from jmodels_cli.files import parts
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.store import hub_cache, names
from jmodels_cli.store.conversions import Conversion
from jmodels_cli.store.hub import Repository
from jmodels_cli.store.names import HubName
from jmodels_cli.store.offers import GGUFOffer
from jmodels_cli.store.resolving import (
    ModelName,
    check_space,
    find_pulled,
    open_repository,
    parse_name,
)

FLOAT_TYPES = "F16", "BF16", "F32"

# It raises if a projector is not the model's.
Check = Callable[[GGUFFile], object]


def find_projector(model: ModelName, file: GGUFFile, check: Check, may_download: bool) -> GGUFFile:
    """`file` is what the name was opened as."""
    name = parse_name(model)
    if folder := _source_folder(name):
        from jmodels_cli.store.convert.projector import converted_projector

        conversion = Conversion.at(file.path)
        if not (conversion and parts.has_projector(folder)):
            raise JModelsError("this model cannot see pictures")
        return GGUFFile(converted_projector(folder, conversion))
    if found := _here(name, file, check):
        return found
    if isinstance(name, Path):
        raise JModelsError(
            "this model cannot see pictures: there is no projector for it beside its file; "
            "if it has one, name it with --mmproj"
        )
    if not may_download:
        raise JModelsError(
            f"this model cannot see pictures: it has no projector here; if {name.repository} "
            f"has one, `jmodels pull --mmproj {model}` fetches it"
        )
    if not (offer := _offered(open_repository(name), file, check)):
        raise JModelsError(
            f"this model cannot see pictures: {name.repository} has no projector for it"
        )
    missing = offer.repository.bytes_missing(offer.files)
    check_space(offer.first_file, {hub_cache.hub_folder(): missing})
    return GGUFFile(offer.download())


def has_projector(model: ModelName, file: GGUFFile, check: Check, asks_hub: bool = True) -> bool:
    """Says whether `find_projector` would find one. It downloads and converts nothing."""
    with suppress(JModelsError):
        name = parse_name(model)
        if folder := _source_folder(name):
            return parts.has_projector(folder)
        if _here(name, file, check):
            return True
        if asks_hub and not isinstance(name, Path):
            repository = open_repository(name)
            if not names.gguf_models(repository.files):
                return parts.PREPROCESSOR_FILE in repository.files and _is_llama(file)
            return _offered(repository, file, check) is not None
    return False


def _is_llama(file: GGUFFile) -> bool:
    return file.metadata.text("general.architecture") == "llama"


def _source_folder(name: Path | HubName) -> Path | None:
    source = name if isinstance(name, Path) else find_pulled(name)
    return source if source and source.is_dir() else None


def _here(name: Path | HubName, file: GGUFFile, check: Check) -> GGUFFile | None:
    own = GGUFFile(file.setup.projector) if file.setup.projector else file.projector()
    if own:
        own = own.projector() or own  # Ollama's projector layer may be a whole model's file.
        check(own)
        return own
    if isinstance(name, Path):
        return _beside(file, check)
    paths = hub_cache.repository_folder(name.repository).glob("snapshots/*/**/*.gguf")
    return _first_fitting(_by_preference(paths, file), check)


def _offered(repository: Repository, file: GGUFFile, check: Check) -> GGUFOffer | None:
    for path in _by_preference(map(Path, repository.files), file):
        offer = GGUFOffer(repository, path.as_posix())
        preview = offer.preview
        with suppress(JModelsError):
            check(preview)
            return offer
    return None


def _beside(file: GGUFFile, check: Check) -> GGUFFile | None:
    """A folder may hold many models, and projectors of different ones may have the same shapes. So
    one that is named for some model serves only that one, or the folder's only model."""
    neighbours: list[Path] = []
    with suppress(OSError):
        neighbours = [path for path in file.path.parent.iterdir() if path.suffix == ".gguf"]
    models = {_base_name(name) for name in names.gguf_models([p.name for p in neighbours])}
    own = _base_name(file.path.name)
    own_names = own, _base_name(file.metadata.text("general.name", ""))

    def is_named_for_it(path: Path) -> bool:
        name = _base_name(path.name)
        is_anothers = name in models - {own}
        return bool(name) and not is_anothers and any(n.startswith(name) for n in own_names)

    projectors = _by_preference(neighbours, file)
    named = sorted(filter(is_named_for_it, projectors), key=lambda p: -len(_base_name(p.name)))
    plain = [path for path in projectors if not _base_name(path.name) or len(models) <= 1]
    found = _first_fitting(named + plain, check)
    if not found and (named or plain):
        check(GGUFFile((named + plain)[0]))  # It says what is wrong with the likeliest.
    return found


def _first_fitting(paths: Iterable[Path], check: Check) -> GGUFFile | None:
    for path in paths:
        with suppress(JModelsError):
            projector = GGUFFile(path)
            check(projector)
            return projector
    return None


def _by_preference(paths: Iterable[Path], model: GGUFFile) -> list[Path]:
    """Returns the projectors among the paths. A quantized model takes a quantized one first."""
    is_float = all(tensor.type.name in FLOAT_TYPES for tensor in model.tensors.values())
    order = (*FLOAT_TYPES, "Q8_0") if is_float else ("Q8_0", *FLOAT_TYPES)

    def rank(path: Path) -> tuple[int, str]:
        quant = names.quant_of(path.name)
        return order.index(quant) if quant in order else len(order), path.name

    return sorted((path for path in paths if names.is_projector(path.name)), key=rank)


def _base_name(name: str) -> str:
    """Returns the letters and digits that say which model a file is of."""
    stem = names.stem_of(name)
    for quant in names.quants_in(name):
        stem = stem.replace(quant, "")
    words = re.findall("[A-Z0-9]+", stem)
    return "".join(word for word in words if word not in ("MMPROJ", "MODEL", "UD", "GGUF"))
