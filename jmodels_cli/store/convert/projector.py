"""Converts the part of a safetensors model that sees to a projector file, as llama.cpp has them."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, MODEL_ARCH, GGMLQuantizationType, GGUFWriter, TensorNameMap

from jmodels_cli.architectures.layers.layer import MAX_LAYERS
from jmodels_cli.engine.native import Bytes
from jmodels_cli.errors import JModelsError, check_integer, one_line
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.metadata import MAX_SIZE
from jmodels_cli.files.parts import PREPROCESSOR_FILE, read_json
from jmodels_cli.files.safetensors import SourceTensor, read_tensors
from jmodels_cli.store.conversions import Conversion, projector_of
from jmodels_cli.store.convert import reading_json, source_files
from jmodels_cli.store.convert.tensor_types import file_type
from jmodels_cli.store.convert.writing import PlannedTensor, write_file, writing
from jmodels_cli.system import permissions
from jmodels_cli.vision import VOCABULARY_KEY
from jmodels_cli.vision.idefics3 import Idefics3

# Each key comes from this one of the vision_config, which transformers leaves out at its default.
SIZES = {
    "embedding_length": ("hidden_size", 1152),
    "feed_forward_length": ("intermediate_size", 3072),
    "block_count": ("num_hidden_layers", 12),
    "attention.head_count": ("num_attention_heads", 16),
    "image_size": ("image_size", 224),
    "patch_size": ("patch_size", 32),
}


def projector_type(model_type: str) -> str:
    """A tower is small beside its work, so fewer than 8 bits would save no time."""
    return model_type if model_type in ("F32", "F16", "BF16") else "Q8_0"


def converted_projector(folder: Path, conversion: Conversion) -> Path:
    """Returns the projector of a conversion in the cache, and makes it if this is its first use."""
    path = projector_of(conversion.path)
    if not path.exists():
        convert_projector(folder, path, GGUFFile(conversion.path), conversion.type_name)
    permissions.narrow(path, source_files(folder))
    return path


def convert_projector(
    folder: Path, out: Path, model: GGUFFile, model_type: str, overwrite: bool = True
) -> None:
    """`model` is the folder's own conversion."""
    type_name = projector_type(model_type)
    with writing(out, source_files(folder), overwrite) as temporary:
        with reading_json(folder):
            writer = GGUFWriter(temporary, "clip")
            writer.add_type("mmproj")
            writer.add_name(one_line(model.metadata.text("general.name")))
            writer.add_quantization_version(GGML_QUANT_VERSION)
            writer.add_file_type(file_type(type_name))
            _add_keys(writer, folder, *model.tensors["token_embd.weight"].shape)
            write_file(writer, _plan_tensors(folder, type_name), temporary)
        Idefics3(GGUFFile(temporary), "packed").build()  # Only a file that will load gets the name.


def _add_keys(writer: GGUFWriter, folder: Path, vocabulary_size: int, text_width: int) -> None:
    config = read_json(folder / "config.json")
    vision = config["vision_config"]
    processor = read_json(folder / PREPROCESSOR_FILE, optional=True)
    if vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise JModelsError(f"GGUF's idefics3 has no {vision['hidden_act']!r} activation")
    sizes = {key: vision.get(name, default) for key, (name, default) in SIZES.items()}
    edge = processor.get("size", {}).get("longest_edge", 4 * sizes["image_size"])
    is_tiled = processor.get("do_image_splitting", True)
    sizes["preproc_image_size"] = edge if is_tiled else sizes["image_size"]
    sizes["projector.scale_factor"] = config.get("scale_factor", 2)
    sizes["projection_dim"] = text_width
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", check_integer(f"the {key}", size, 1, MAX_SIZE))
    writer.add_uint32(VOCABULARY_KEY, vocabulary_size)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(float(vision.get("layer_norm_eps", 1e-6)))
    writer.add_vision_image_mean([float(mean) for mean in processor.get("image_mean", [0.5] * 3)])
    writer.add_vision_image_std([float(std) for std in processor.get("image_std", [0.5] * 3)])


def _plan_tensors(folder: Path, type_name: str) -> list[PlannedTensor]:
    names = TensorNameMap(MODEL_ARCH.MMPROJ, MAX_LAYERS)
    plans: dict[str, PlannedTensor] = {}
    for source in read_tensors(folder, {}):
        if not re.match(r"model\.(vision_model|connector)\.", source.name):
            continue
        name = names.get_name(source.name, (".weight", ".bias"))
        if name is None or name in plans:
            raise JModelsError(f"GGUF's idefics3 has no place for tensor {source.name!r}")
        shape = source.shape
        if len(shape) > 2:  # This is the patches' kernel.
            source = replace(source, shape=(math.prod(shape[:-1]), shape[-1]))
        source.check()
        kind = type_name if len(shape) == 2 and "position_embd" not in name else "F32"
        if kind == "Q8_0" and shape[-1] % 32:
            kind = "F16"
        plans[name] = PlannedTensor(name, GGMLQuantizationType[kind], shape, partial(_read, source))
    return list(plans.values())


def _read(source: SourceTensor, piece: slice) -> tuple[Bytes, str]:
    return source.stored(np.arange(source.shape[0])[piece]), source.dtype
