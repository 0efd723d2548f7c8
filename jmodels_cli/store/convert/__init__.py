"""Converts a safetensors model to a standard GGUF file.

Tensors are renamed, rearranged and quantized a piece at a time, so a model need not fit in memory.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, MODEL_ARCH, GGMLQuantizationType, GGUFWriter, TensorNameMap
from numpy.typing import NDArray

from jmodels_cli.architectures import build_network
from jmodels_cli.engine.native import Bytes
from jmodels_cli.errors import JModelsError, one_line
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.parts import (
    COMPANION_FILES,
    PREPROCESSOR_FILE,
    check_companion,
    check_formats,
    has_projector,
    weight_files,
)
from jmodels_cli.files.safetensors import MALFORMED, SourceTensor, neighbouring_pairs, read_tensors
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.store.convert.encoders import pooling_file, tensor_name
from jmodels_cli.store.convert.importance import MomentSource
from jmodels_cli.store.convert.keys import Config
from jmodels_cli.store.convert.tensor_types import Mix, file_type
from jmodels_cli.store.convert.vocabulary import add_vocabulary
from jmodels_cli.store.convert.writing import PlannedTensor, write_header, write_model, writing
from jmodels_cli.tokenizer import Tokenizer

# What sees is left out, and so are the tables that readers compute for themselves.
_LEFT_OUT = re.compile(
    r"vision_(tower|model)|multi_modal_projector|connector\.|"
    r"rotary_emb\.inv_freq|\.attn\.(masked_)?bias$"
)

Sources = dict[str, SourceTensor]


def convert(
    folder: Path,
    out: Path,
    type_name: str,
    name: str,
    overwrite: bool = True,
    moments: MomentSource | None = None,
) -> None:
    with writing(out, source_files(folder), overwrite) as temporary:
        with reading_json(folder):
            write_model(partial(_plan, folder, temporary, name, {}), temporary, type_name, moments)
        # Only a file that will load gets the name.
        file = GGUFFile(temporary)
        build_network(file).check_tokenizer(Tokenizer(file.metadata))
        del file  # Windows cannot rename a file that is mapped.


def convert_header(
    folder: Path, out: Path, type_name: str, name: str, sizes: Mapping[str, int]
) -> int:
    """Writes the start of the file that a folder would become, and returns that file's size. The
    weight files hold only their headers, and `sizes` says how large they really are."""
    with reading_json(folder):
        writer, tensors = _plan(folder, out, name, sizes, type_name, is_guided=False)
        write_header(writer, tensors)
    parts = out.stat().st_size, *(tensor.size for tensor in tensors)
    return sum(writer.ggml_pad(size, writer.data_alignment) for size in parts)


def source_files(folder: Path) -> list[Path]:
    """Returns every file that a conversion reads."""
    companions = [folder / file for file in COMPANION_FILES]
    companions += sorted(folder.glob("additional_chat_templates/*.jinja"))
    with reading_json(folder):
        if (pooling := pooling_file(folder)) and pooling not in companions:
            companions.append(pooling)
        if has_projector(folder):
            companions.append(folder / PREPROCESSOR_FILE)
    companions = list(filter(os.path.exists, companions))
    for path in companions:
        check_companion(path)
    weights = [folder / file for file in weight_files(folder)]
    return [*companions, *filter(os.path.exists, weights)]


@contextmanager
def reading_json(folder: Path) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # A table that is not finite gets its own error.
            yield
    except MALFORMED as error:
        raise JModelsError(
            f"a JSON file in {folder} has a missing or malformed entry: {error!r}"
        ) from error


def _plan(
    folder: Path, out: Path, name: str, sizes: Mapping[str, int], type_name: str, is_guided: bool
) -> tuple[GGUFWriter, list[PlannedTensor]]:
    if type_name not in CONVERT_TYPES:
        raise JModelsError(f"cannot convert to {type_name}; choose from {', '.join(CONVERT_TYPES)}")
    source_files(folder)  # It refuses a file that the gguf package must not be left to read.
    config = Config(folder)
    check_formats(str(folder), {path.name for path in folder.iterdir()})
    writer = GGUFWriter(out, config.architecture)
    writer.add_name(one_line(name))
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_file_type(file_type(type_name))
    config.add_keys(writer)
    sources = _named_sources(folder, config, sizes)
    size = add_vocabulary(writer, folder, config, _embedding_rows(sources, config))
    mix = Mix(type_name, config.layers, config.kv_heads < config.heads, is_guided=is_guided)
    return writer, _plan_tensors(sources, config, size, mix)


def _named_sources(folder: Path, config: Config, sizes: Mapping[str, int]) -> Sources:
    """Checks the tensors that a text model needs, and returns them under GGUF's names."""
    names = TensorNameMap(MODEL_ARCH[config.architecture.upper()], config.layers)
    sources: Sources = {}
    for source in read_tensors(folder, sizes):
        known: str | None = re.sub(r"(language|text)_model\.", "", source.name)
        if config.architecture == "bert":
            known = tensor_name(source.name, config.is_classifier)
        if known is None or _LEFT_OUT.search(known):
            continue
        name = names.get_name(known, (".weight", ".bias"))
        if name is None or name in sources:
            raise JModelsError(
                f"GGUF's {config.architecture} has no place for tensor {source.name!r}"
            )
        source.check()
        if config.architecture == "gpt2" and name.startswith("blk.") and len(source.shape) == 2:
            source = replace(source, shape=source.shape[::-1], by_column=True)
        sources[name] = source
    is_tied = config.values.get("tie_word_embeddings", True)
    if is_tied and "token_embd.weight" not in sources and "output.weight" in sources:
        sources["token_embd.weight"] = sources.pop("output.weight")  # Either name may be saved.
    makes_vectors = config.architecture == "bert" or pooling_file(folder)
    if not (is_tied or makes_vectors or "output.weight" in sources):
        raise JModelsError(
            "config.json says that the model has an output head of its own, and the weights lack "
            "lm_head.weight; save the whole model, as AutoModelForCausalLM loads it"
        )
    return sources


def _embedding_rows(sources: Sources, config: Config) -> int:
    table = sources.get("token_embd.weight")
    if table is None or table.shape[1:] != (config.width,):
        raise JModelsError(f"the model has no embeddings of config.json's width, {config.width}")
    return table.shape[0]


def _plan_tensors(
    sources: Sources, config: Config, vocabulary_size: int, mix: Mix
) -> list[PlannedTensor]:
    if (divisors := config.rope_divisors()) is not None:
        table = SourceTensor("rope_freqs.weight", "F32", divisors.shape, divisors.view(np.uint8))
        sources = {table.name: table} | sources
    types = mix.types({name: source.shape for name, source in sources.items()})
    plans = []
    for name, source in sources.items():
        rows = np.arange(source.shape[0])
        if name in ("token_embd.weight", "output.weight"):
            rows = rows[:vocabulary_size]
        if name == "position_embd.weight":
            rows = rows[config.first_position :][: config.context]
        if config.architecture == "llama" and re.search(r"attn_[qk]\.", name):
            if len(rows) % config.head_size or config.head_size % 2:
                raise JModelsError(
                    f"tensor {source.name!r} has the shape {source.shape}, which does not fit "
                    f"config.json's heads of {config.head_size}"
                )
            rows = neighbouring_pairs(len(rows), config.head_size)
        # Gemma's norms multiply by one plus their weight.
        plus_one = config.architecture == "gemma3" and name.endswith("norm.weight")
        kind = types.get(name, GGMLQuantizationType.F32)
        shape = (len(rows), *source.shape[1:])
        plans.append(PlannedTensor(name, kind, shape, partial(_read, source, rows, plus_one)))
    return plans


def _read(
    source: SourceTensor, rows: NDArray[np.intp], plus_one: bool, piece: slice
) -> tuple[Bytes, str]:
    if plus_one:
        return (source.floats(rows[piece]) + np.float32(1)).view(np.uint8), "F32"
    return source.stored(rows[piece]), source.dtype
