"""Finds a model's projector: in its file, beside it, in its repository, or by converting it."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.store import hub_cache, names
from jmodels_cli.store.conversions import Conversion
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


class NoProjectorError(JModelsError):
    """The model cannot see, as far as is known."""


def find_projector(model: ModelName, file: GGUFFile, check: Check, may_download: bool) -> GGUFFile:
    """`file` is what the name was opened as."""
    if within := file.projector():
        return within
    name = parse_name(model)
    source = name if isinstance(name, Path) else find_pulled(name)
    if source and source.is_dir() and (conversion := Conversion.at(file.path)):
        from jmodels_cli.store.convert.projector import converted_projector

        if not (path := converted_projector(source, conversion)):
            raise NoProjectorError("this model cannot see pictures")
        return GGUFFile(path)
    if isinstance(name, Path):
        return _beside(file, check)
    folder = hub_cache.repository_folder(name.repository)
    here = [path for path in folder.glob("snapshots/*/**/*.gguf") if path.is_file()]
    if found := _first_fitting(_by_preference(here, file), check):
        return found
    if not may_download:
        raise NoProjectorError(
            f"this model has no projector here, so it cannot see pictures; if {name.repository} "
            f"has one, `jmodels pull --mmproj {name.repository}` fetches it"
        )
    repository = open_repository(name)
    for path in _by_preference(map(Path, repository.files), file):
        offer = GGUFOffer(repository, path.as_posix())
        with suppress(_MismatchError):
            _checked(offer.preview, check)
            check_space(path.name, {folder: repository.bytes_missing(offer.files)})
            return GGUFFile(offer.download())
    raise NoProjectorError(
        f"this model cannot see pictures: {name.repository} has no projector for it"
    )


def _beside(file: GGUFFile, check: Check) -> GGUFFile:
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
    if named:  # A fault in it should be heard of.
        return _first_fitting(named, check) or _checked(GGUFFile(named[0]), check)
    if found := _first_fitting(plain, check):
        return found
    raise NoProjectorError(
        "this model cannot see pictures: there is no projector for it beside its file; "
        "if it has one, name it with --mmproj"
    )


class _MismatchError(JModelsError):
    pass


def _checked(projector: GGUFFile, check: Check) -> GGUFFile:
    try:
        check(projector)
    except JModelsError as error:
        raise _MismatchError(str(error)) from None
    return projector


def _first_fitting(paths: Iterable[Path], check: Check) -> GGUFFile | None:
    for path in paths:
        with suppress(JModelsError):
            return _checked(GGUFFile(path), check)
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
