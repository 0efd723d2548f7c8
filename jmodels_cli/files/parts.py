"""Which files make up a model: the shards of a GGUF file, or those in a folder from transformers.

`list` and shell completion import it, so it needs no NumPy.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jmodels_cli.errors import JModelsError
from jmodels_cli.system.files import check_regular
from jmodels_cli.system.text import decode, parse_json

MAX_JSON_BYTES = 128 << 20
SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
INDEX_FILE = "model.safetensors.index.json"
MODULES_FILE = "modules.json"  # sentence-transformers lists here what follows the model.
PROMPTS_FILE = "config_sentence_transformers.json"
POOLING_FILE = "1_Pooling/config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"  # It counts only if the projector is converted.
SEEING_TYPES = "idefics3", "smolvlm"
ENCODER_TYPES = "bert", "roberta", "xlm-roberta"
COMPANION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
    MODULES_FILE,
    "sentence_bert_config.json",
    POOLING_FILE,
    PROMPTS_FILE,
)


def shard_names(name: str) -> list[str]:
    """Returns the names of all the shards in a file's set, or its own name if it is whole."""
    if not (match := SHARD_NAME.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(max(1, int(match[2])))]


def check_companion(path: Path) -> None:
    """Refuses one of the files beside the weights, if it would be unsafe to read whole."""
    check_regular(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise JModelsError(f"{path} is over the limit of {MAX_JSON_BYTES} bytes")


def load_json(path: Path) -> Any:
    try:
        check_companion(path)
        return parse_json(decode(path.read_bytes(), str(path)))
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise JModelsError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    if not isinstance(value := load_json(path), dict):
        raise JModelsError(f"{path} must hold a JSON object")
    return value


def has_projector(folder: Path) -> bool:
    """Says whether the model has a part for pictures that `convert` knows."""
    return read_json(folder / "config.json", optional=True).get("model_type") in SEEING_TYPES


def configured_template(path: Path) -> object:
    """Returns the chat template in a JSON file, or of a list of named ones, the default."""
    source = read_json(path, optional=True).get("chat_template")
    if not isinstance(source, list):
        return source
    named = {str(e.get("name")): e.get("template") for e in source if isinstance(e, dict)}
    if "default" not in named and len(named) != 1:
        raise JModelsError(
            f"{path} has the chat templates {sorted(named)}, and none named default; rename one"
        )
    return named.get("default", next(iter(named.values())))


def check_formats(model: str, files: Collection[str]) -> None:
    """Says what to do with a model that transformers saved in one of its older formats."""
    pickles = sorted(name for name in files if re.fullmatch(r"pytorch_model.*\.bin", name))
    if pickles and not {INDEX_FILE, "model.safetensors"} & {*files}:
        raise JModelsError(
            f"{model} has its weights only in {pickles[0]}, a pickle, which could run code; "
            "load the model in transformers, and write safetensors with save_pretrained"
        )
    if "tokenizer.json" not in files:
        slow = sorted(
            {"tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model"} & {*files}
        )
        raise JModelsError(
            f"{model} has {f'{slow[0]}, but ' if slow else ''}no tokenizer.json; load the "
            "tokenizer with transformers' AutoTokenizer, and write it there with save_pretrained"
        )


def weight_files(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX_FILE, optional=True).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and name.isprintable() for name in weight_map.values()
    ):
        raise JModelsError(
            f"the weight_map in {folder / INDEX_FILE} must name a file for each tensor"
        )
    return sorted({Path(name).name for name in weight_map.values()}) or ["model.safetensors"]
