"""The models that a repository offers, and what their headers say before anything is downloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import HeaderReader, Preview, read_header
from jmodels_cli.files.parts import (
    COMPANION_FILES,
    INDEX_FILE,
    MAX_JSON_BYTES,
    MODULES_FILE,
    PREPROCESSOR_FILE,
    check_formats,
    has_projector,
    shard_names,
    weight_files,
)
from jmodels_cli.files.safetensors import header_length
from jmodels_cli.options import CONVERT_TYPES, DEFAULT_CONVERT_TYPE
from jmodels_cli.store import hub_cache, names
from jmodels_cli.store.cache_folder import converted_folder
from jmodels_cli.store.hub import Repository

# A header's length is known only once it has been read. A large vocabulary makes it 6 to 16 MiB.
FIRST_HEADER_BYTES = 1 << 16
HEADER_STEP = 4 << 20
MAX_HEADER_BYTES = 128 << 20


@dataclass
class GGUFOffer:
    repository: Repository
    first_file: str

    @property
    def label(self) -> str:
        return names.label_of(self.first_file, self.repository.files)

    @property
    def files(self) -> list[str]:
        return shard_names(self.first_file)

    def size(self) -> int:
        return sum(self.repository.file(name).size for name in self.files)

    @cached_property
    def preview(self) -> Preview:
        with _scratch(self.repository) as folder:
            headers = [self._header(name, folder / str(n)) for n, name in enumerate(self.files)]
        return Preview(self.repository.snapshot / self.first_file, headers)

    def download(self) -> Path:
        return self.repository.download(self.files)

    def _header(self, name: str, start: Path) -> HeaderReader:
        length = FIRST_HEADER_BYTES
        while length <= MAX_HEADER_BYTES:
            self.repository.read_start(name, start, length)
            if header := read_header(start, self.repository.file(name).size, name):
                return header
            length = min(4 * length, length + max(HEADER_STEP, length // 2))
        raise JModelsError(f"{name} is cut off, or its header is over {MAX_HEADER_BYTES} bytes")


@dataclass
class SafetensorsOffer:
    """The model that a repository's safetensors convert to."""

    repository: Repository
    label: str

    @property
    def files(self) -> list[str]:
        return self._headers[0]

    def size(self) -> int:
        return self.preview.size

    @property
    def preview(self) -> Preview:
        return self._headers[1]

    def download(self) -> Path:
        folder = self.repository.download(self.files).parent
        if MODULES_FILE not in self.files:
            hub_cache.note_no_modules(folder)
        return folder

    @cached_property
    def _headers(self) -> tuple[list[str], Preview]:
        from jmodels_cli.store.convert import convert_header
        from jmodels_cli.store.convert.keys import Config

        hub = self.repository
        check_formats(hub.name, hub.files)
        companions = [name for name in COMPANION_FILES if name in hub.files]
        with _scratch(hub) as folder:
            for name in companions:
                (folder / name).parent.mkdir(exist_ok=True)
                hub.read_start(name, folder / name, MAX_JSON_BYTES + 1)
                if name == "config.json":  # Most models that cannot be used show it here.
                    Config(folder)
            if has_projector(folder) and PREPROCESSOR_FILE in hub.files:
                companions.append(PREPROCESSOR_FILE)
            sizes = {name: hub.file(name).size for name in weight_files(folder)}
            for name in sizes:
                hub.read_start(name, folder / name, FIRST_HEADER_BYTES)
                length = header_length((folder / name).read_bytes())
                hub.read_start(name, folder / name, length if length <= MAX_JSON_BYTES else 0)
            start = folder / "start"
            size = convert_header(folder, start, self.label, hub.name, sizes)
            header = read_header(start, size, hub.name)
        assert header
        # The weights come last, so a snapshot that has them has everything.
        return [*companions, *sizes], Preview(converted_folder(), [header])


Offer = GGUFOffer | SafetensorsOffer


def offers(repository: Repository) -> list[Offer]:
    """Lists its GGUF models, or else what its safetensors become in the two usual types."""
    found: list[Offer] = [GGUFOffer(repository, f) for f in names.gguf_models(repository.files)]
    return found or [choose(repository, quant) for quant in names.DEFAULT_QUANTS]


def choose(repository: Repository, quant: str | None, safetensors_only: bool = False) -> Offer:
    files = [] if safetensors_only else repository.files
    name = repository.name
    if chosen := names.pick_named(files, [quant] if quant else names.DEFAULT_QUANTS):
        return GGUFOffer(repository, chosen)
    has_weights = INDEX_FILE in repository.files or "model.safetensors" in repository.files
    if has_weights and "config.json" in repository.files:
        if quant not in (None, *CONVERT_TYPES):
            raise JModelsError(
                f"{name} has no {quant} file, and its safetensors convert only to "
                + ", ".join(CONVERT_TYPES)
            )
        return SafetensorsOffer(repository, quant or DEFAULT_CONVERT_TYPE)
    if not (models := names.gguf_models(files) or names.gguf_drafters(files)):
        if "adapter_config.json" in repository.files:
            raise JModelsError(f"{name} is a LoRA adapter; download it, and give it as --lora")
        if any(file.startswith("pytorch_model") for file in repository.files):
            check_formats(name, repository.files)
        kinds = "safetensors" if safetensors_only else "GGUF or safetensors"
        raise JModelsError(f"{name} holds no {kinds} model")
    if not quant and len(models) == 1:
        return GGUFOffer(repository, models[0])
    offered = ", ".join(sorted({names.label_of(model, files) for model in models}))
    raise JModelsError(
        f"{name} has no {quant or ' or '.join(names.DEFAULT_QUANTS)} file; "
        f"add one of these after a colon: {offered}"
    )


@contextmanager
def _scratch(repository: Repository) -> Iterator[Path]:
    """Yields a temporary folder, whose name means nothing to the user."""
    with TemporaryDirectory(prefix="jmodels-", ignore_cleanup_errors=True) as folder:
        try:
            yield Path(folder)
        except JModelsError as error:
            raise type(error)(str(error).replace(folder, repository.name)) from None
