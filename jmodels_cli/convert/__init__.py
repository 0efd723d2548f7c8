"""Safetensors models to standard GGUF files."""

import hashlib
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from jmodels_cli.choices import CONVERT_TYPES
from jmodels_cli.convert.config import Config
from jmodels_cli.convert.tensors import plan_tensors, write_tensors
from jmodels_cli.convert.vocabulary import add_vocabulary
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.safetensors import COMPANION_FILES, weight_files
from jmodels_cli.files.storage import converted_folder, replacing

# Part of a cached file's name. Raise it when the same source would convert to a better file.
CONVERTER_VERSION = 1


def convert(folder: Path, out: Path, type_name: str, name: str) -> None:
    if type_name not in CONVERT_TYPES:
        raise JModelsError(f"cannot convert to {type_name}; choose from {', '.join(CONVERT_TYPES)}")
    with replacing(out) as temporary:
        try:
            config = Config(folder)
            writer = GGUFWriter(temporary, config.architecture)
            writer.add_name(name)
            writer.add_quantization_version(GGML_QUANT_VERSION)
            writer.add_file_type(_file_type(type_name))
            config.add_keys(writer)
            vocabulary_size = add_vocabulary(writer, folder, config)
            tensors = plan_tensors(folder, config, vocabulary_size, type_name)
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise JModelsError(
                f"a JSON file in {folder} has a missing or malformed entry: {error!r}"
            ) from error
        write_tensors(writer, tensors)


def converted(folder: Path, type_name: str, name: str) -> Path:
    """The folder's model in the cache, converted now unless it has been since it last changed."""
    sources = [folder / file for file in (*COMPANION_FILES, *weight_files(folder))]
    stamps = [
        (str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in sources if p.exists()
    ]
    digest = hashlib.sha256(ascii((CONVERTER_VERSION, stamps)).encode()).hexdigest()[:16]
    out = converted_folder() / f"{name.replace('/', '--')}-{digest}-{type_name}.gguf"
    if not out.exists():
        convert(folder, out, type_name, name)
    return out


def _file_type(type_name: str) -> LlamaFileType:
    irregular = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}
    return LlamaFileType[irregular.get(type_name, f"MOSTLY_{type_name}")]
