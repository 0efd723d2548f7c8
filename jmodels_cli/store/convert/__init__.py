"""Safetensors models to standard GGUF files."""

import hashlib
import os
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from jmodels_cli.architectures import build_network
from jmodels_cli.errors import JModelsError, one_line
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.safetensors import COMPANION_FILES, MALFORMED, check_companion, weight_files
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.store.convert.config import Config
from jmodels_cli.store.convert.tensors import (
    embedding_rows,
    named_sources,
    plan_tensors,
    write_tensors,
)
from jmodels_cli.store.convert.vocabulary import add_vocabulary
from jmodels_cli.system.files import converted_folder, replacing
from jmodels_cli.tokenizer import Tokenizer

# Part of a cached file's name. Raise it when the same source would convert to a better file.
CONVERTER_VERSION = 1


def convert(folder: Path, out: Path, type_name: str, name: str) -> None:
    if type_name not in CONVERT_TYPES:
        raise JModelsError(f"cannot convert to {type_name}; choose from {', '.join(CONVERT_TYPES)}")
    with replacing(out) as temporary:
        try:
            with np.errstate(all="ignore"):  # what is not finite is refused below
                _write(folder, temporary, type_name, name)
        except MALFORMED as error:
            raise JModelsError(
                f"a JSON file in {folder} has a missing or malformed entry: {error!r}"
            ) from error
        # Only a file that will load gets the name.
        file = GGUFFile(temporary)
        build_network(file, "packed").check_vocabulary(len(Tokenizer(file.metadata).vocabulary))


def _write(folder: Path, out: Path, type_name: str, name: str) -> None:
    for path in (folder / file for file in COMPANION_FILES):
        if path.exists():
            check_companion(path)
    config = Config(folder)
    writer = GGUFWriter(out, config.architecture)
    writer.add_name(one_line(name))
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_file_type(_file_type(type_name))
    config.add_keys(writer)
    sources = named_sources(folder, config)
    size = add_vocabulary(writer, folder, config, embedding_rows(sources, config))
    write_tensors(writer, out, plan_tensors(sources, config, size, type_name))


def converted(folder: Path, type_name: str, name: str) -> Path:
    """The folder's model in the cache, converted now unless it has been since it last changed."""
    sources = [folder / file for file in (*COMPANION_FILES, *weight_files(folder))]
    stamps = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
        for path in filter(os.path.exists, sources)
    ]
    digest = hashlib.sha256(ascii((CONVERTER_VERSION, stamps)).encode()).hexdigest()[:16]
    out = converted_folder() / f"{name.replace('/', '--')}-{digest}-{type_name}.gguf"
    if not out.exists():
        convert(folder, out, type_name, name)
    return out


def _file_type(type_name: str) -> LlamaFileType:
    irregular = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}
    return LlamaFileType[irregular.get(type_name, f"MOSTLY_{type_name}")]
