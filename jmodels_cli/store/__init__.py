"""Finds the file that a model's name stands for."""

import os
from pathlib import Path

from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.options import DEFAULT_CONVERT_TYPE
from jmodels_cli.store.hub import HubName, fetch

ModelName = str | os.PathLike[str]


def open_model(model: ModelName) -> GGUFFile:
    """Opens a model, which is first downloaded and converted if need be."""
    path, name, quant = find_source(model)
    if path.is_dir():
        from jmodels_cli.store.convert import converted

        path = converted(path, quant or DEFAULT_CONVERT_TYPE, name)
    return GGUFFile(path)


def find_source(model: ModelName, safetensors_only: bool = False) -> tuple[Path, str, str | None]:
    """Returns a file or folder, the model's name, and the quantization that was asked for."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise JModelsError(f"a model is a path or a Hugging Face name, not {model!r}")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises on an unknown ~user)
    if os.path.exists(path):  # noqa: PTH110 (pathlib raises on a name that is too long)
        return path, path.resolve().name, None
    if isinstance(model, str) and (name := HubName.parse(model)):
        return fetch(name, safetensors_only), name.repository, name.quant
    raise JModelsError(f"{path} does not exist; name a GGUF file, a model's folder or owner/repo")
