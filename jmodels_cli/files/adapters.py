"""Reads a LoRA adapter, from a GGUF file or from a folder as PEFT saves it.

An adapter changes a matrix W to W + scale * B A. Its tensors get llama.cpp's names, which are the
matrix's with `.lora_a` and `.lora_b` added.
"""

import hashlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, GGMLQuantizationType, TensorNameMap
from numpy.typing import NDArray

from jmodels_cli.errors import JModelsError, check_number
from jmodels_cli.files.adapter_extras import (
    MERGE_FIRST,
    check_same_tokens,
    is_copy_of_table,
    own_template,
)
from jmodels_cli.files.gguf_file import GGUFFile, Tensor
from jmodels_cli.files.metadata import MAX_FLOAT
from jmodels_cli.files.parts import read_json
from jmodels_cli.files.safetensors import MALFORMED, SourceTensor, neighbouring_pairs, read_file
from jmodels_cli.options import checked

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"

# Each of these settings makes an adapter more than a low-rank update at every position.
_PEFT_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "layer_replication", "target_parameters"),
    *("use_bdlora", "use_dora", "use_qalora"),
)
# These ways of initializing an adapter change the base model too.
_CHANGES_THE_BASE = re.compile("corda|loftq|lora_ga|olora|pissa")
_PEFT_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# Text never meets the encoders of other media.
_LEFT_OUT = re.compile(r"\.(visual|\w+_tower|multi_modal_\w+|embed_(vision|audio))\.")
# A repeat that must match at least once. The first group says whether it follows a bracket.
_REPEAT = re.compile(r"([)}]?)(?:\+|\{(\d+))")
_VERBOSE_FLAG = re.compile(r"\(\?[\w-]*x")
MAX_UNROLLED_CHARACTERS = 100_000
# Converters reorder the rows of these architectures' queries and keys.
_PAIRS_NEIGHBOURS = re.compile("granite.*|llama|mistral3|muse-glimmer|nemotron_h.*|smollm3")

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Adapter:
    tensors: dict[str, Tensor]
    scales: dict[str, float]  # There is one for each matrix that it changes.
    template: str | None = None  # It was trained with this chat template, and not its base's.

    @property
    def digest(self) -> str:
        """Names the update, whatever its file is called and whenever that was written."""
        shapes = [(name, t.type.name, t.shape) for name, t in sorted(self.tensors.items())]
        digest = hashlib.sha256(ascii([shapes, sorted(self.scales.items())]).encode())
        for _, tensor in sorted(self.tensors.items()):
            digest.update(tensor.rows[:].data)
        return f"lora-{digest.hexdigest()[:16]}"


def is_adapter(file: GGUFFile) -> bool:
    return file.metadata.text("general.type", "") == "adapter"


def open_adapter(
    name: str | os.PathLike[str] | None, scale: float | None, base: GGUFFile
) -> Adapter | None:
    """Reads the adapter that `--lora` names, or that comes with the model's name, if any."""
    strength = checked("lora_scale", scale)
    if base.setup.adapter and name is not None:
        raise JModelsError("the model has an adapter of its own, and jmodels applies one at a time")
    name = base.setup.adapter or name
    if name is None:
        if strength is not None:
            raise JModelsError("a scale for a LoRA adapter is given, but no adapter")
        return None
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise JModelsError(f"a LoRA adapter is a path, not {name!r}")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown ~user)
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises on a name that is too long)
        raise JModelsError(f"{path} does not exist; name a GGUF adapter or a PEFT folder")
    path = path.parent if path.name in (PEFT_CONFIG, PEFT_WEIGHTS) else path
    try:
        adapter = _read_peft(path, base) if path.is_dir() else _read_gguf(path, base)
    except MALFORMED as error:
        raise JModelsError(
            f"the adapter {path} has a missing or malformed entry: {error!r}"
        ) from None
    if not adapter.scales:
        raise JModelsError(f"the adapter {path} changes nothing that text goes through")
    strength = 1 if strength is None else strength
    scales = {
        stem: check_number("the adapter's scale", own * strength, -MAX_FLOAT, MAX_FLOAT)
        for stem, own in adapter.scales.items()
    }
    return replace(adapter, scales=scales)


def _read_gguf(path: Path, base: GGUFFile) -> Adapter:
    file = GGUFFile(path)
    if not is_adapter(file) or file.metadata.text("adapter.type", "") != "lora":
        raise JModelsError(f"{path} is not a LoRA adapter")
    theirs, ours = (each.metadata.text("general.architecture") for each in (file, base))
    if theirs != ours:
        raise JModelsError(f"the adapter is for a {theirs} model, and this one is {ours}")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise JModelsError(f"{path} is an activated LoRA, which jmodels cannot apply")
    alpha = file.metadata.number("adapter.lora.alpha", 0)
    scales = {}
    for name in file.tensors:
        stem = name.rpartition(".")[0]
        factors = f"{stem}.lora_a", f"{stem}.lora_b"
        if name not in factors or not file.tensors.keys() >= set(factors):
            raise JModelsError(f"the adapter's tensor {name!r} is not one of a pair of factors")
        scales[stem] = alpha / file.tensors[factors[1]].shape[-1] if alpha else 1
    return Adapter(file.tensors, scales, file.metadata.text("tokenizer.chat_template", "") or None)


def _read_peft(folder: Path, base: GGUFFile) -> Adapter:
    config = _peft_config(folder)
    layout = _Layout(base)
    modules: dict[str, dict[str, Floats]] = {}
    for source in read_file(folder / PEFT_WEIGHTS):
        if _LEFT_OUT.search(source.name):
            continue
        if match := _PEFT_FACTOR.fullmatch(source.name):
            modules.setdefault(match[1], {})[match[2] or match[3]] = _matrix(source)
        elif not is_copy_of_table(source, base):
            raise JModelsError(f"the adapter replaces all of {source.name!r}; {MERGE_FIRST}")
    tensors = {}
    scales = {}
    for module, factors in modules.items():
        if len(factors) < 2:
            raise JModelsError(f"the adapter has only one of the two factors for {module!r}")
        rank = len(factors["A"])
        scale = _alpha(config, module) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        for stem, *pair in layout.as_converted(module, factors["A"], factors["B"]):
            scales[stem] = scale
            for name, values in zip((f"{stem}.lora_a", f"{stem}.lora_b"), pair, strict=True):
                stored = np.ascontiguousarray(values).view(np.uint8)
                tensors[name] = Tensor(name, GGMLQuantizationType.F32, values.shape, stored)
    check_same_tokens(folder, base)
    return Adapter(tensors, scales, own_template(folder))


def _peft_config(folder: Path) -> dict[str, Any]:
    if not (folder / PEFT_CONFIG).exists():
        raise JModelsError(f"{folder} has no {PEFT_CONFIG}; name a GGUF adapter or a PEFT folder")
    config = read_json(folder / PEFT_CONFIG)
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise JModelsError(f"the adapter is of the type {kind!r}, and not LoRA; {MERGE_FIRST}")
    variants = [key for key in _PEFT_VARIANTS if config.get(key)]
    if _CHANGES_THE_BASE.match(str(config.get("init_lora_weights")).lower()):
        variants.append("init_lora_weights")
    if variants:
        raise JModelsError(f"jmodels cannot apply the adapter's {variants[0]}; {MERGE_FIRST}")
    if not (folder / PEFT_WEIGHTS).exists():
        raise JModelsError(f"{folder} has no {PEFT_WEIGHTS}; save the adapter as safetensors")
    if sum(map(_growth, config.get("alpha_pattern") or {})) > MAX_UNROLLED_CHARACTERS:
        raise JModelsError("the adapter's alpha_pattern is too complex; name its modules plainly")
    return config


def _growth(pattern: str) -> float:
    """Bounds the characters that a pattern gains as `regex` unrolls its repeats, which happens
    before any time limit applies. Only the repeats of groups can nest."""
    if _VERBOSE_FLAG.search(pattern):  # Spaces and comments could hide a repeat.
        return math.inf
    copies = 1.0
    length = float(len(pattern))
    for bracket, least in _REPEAT.findall(pattern):
        if bracket:
            copies *= float(least or 1) + 1
        else:
            length += float(least or 0)
    return copies * length - len(pattern)


def _matrix(source: SourceTensor) -> Floats:
    source.check()
    if len(source.shape) != 2:
        raise JModelsError(f"the adapter's tensor {source.name!r} is not a matrix")
    return source.floats(np.arange(source.shape[0]))


def _alpha(config: dict[str, Any], module: str) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a module's name."""
    import regex

    alpha = config.get("lora_alpha", 8)
    try:
        for pattern, own in (config.get("alpha_pattern") or {}).items():
            if regex.match(rf"(.*\.)?({pattern})$", module, timeout=0.1):
                alpha = own
                break
    except (regex.error, TimeoutError) as error:
        raise JModelsError(f"the adapter's alpha_pattern cannot be matched: {error}") from None
    return check_number("the adapter's lora_alpha", alpha, -MAX_FLOAT, MAX_FLOAT)


class _Layout:
    """Does to an update what converters did to the matrix that it changes."""

    def __init__(self, base: GGUFFile) -> None:
        self._architecture = base.metadata.text("general.architecture")
        self._keys = base.metadata.section(self._architecture)
        self._tensors = base.tensors
        known = {name: key for key, name in MODEL_ARCH_NAMES.items()}
        if self._architecture not in known:
            raise JModelsError(f"unknown architecture {self._architecture!r}")
        self._layers = self._keys.integer("block_count", most=len(base.tensors))
        self._names = TensorNameMap(known[self._architecture], self._layers)

    def as_converted(
        self, module: str, a: Floats, b: Floats
    ) -> Iterator[tuple[str, Floats, Floats]]:
        """Yields the name of each matrix that a module became, with the factors for it."""
        if match := re.fullmatch(r".*layers\.(\d+)\.shared_mlp\.(in|out)put_linear", module):
            # Granite 4 has its gate and its up projection in one module.
            stem = f"blk.{match[1]}.ffn_{{}}.weight"
            stem = stem if stem.format("up") in self._tensors else stem.replace("{}", "{}_shexp")
            roles = ("gate", "up") if match[2] == "in" else ("down",)
            for role, rows in zip(roles, np.array_split(b, len(roles)), strict=True):
                yield stem.format(role), a, rows
            return
        # transformers calls the trunk of a Nemotron-H `model`, and its checkpoints `backbone`.
        saved = re.sub(r"^model(?=\..*(mixer|embeddings))", "backbone", module)
        name = self._names.get_name(saved.replace("language_model.", ""))
        if name is None or name.endswith("_exps"):
            raise JModelsError(
                f"the adapter changes {module!r}, which is not a matrix of this "
                f"{self._architecture} model"
            )
        role = name.rpartition(".")[2]
        is_tiled = ".linear_attn." in module and self._architecture.startswith("qwen35")
        if role == "token_embd":
            a = a.T
        elif role in ("attn_q", "attn_k") and _PAIRS_NEIGHBOURS.fullmatch(self._architecture):
            heads = self._keys.integer_at("attention.head_count", 0, self._layers)
            implied = self._keys.integer("embedding_length") // heads
            size = self._keys.integer("attention.key_length", implied)
            if len(b) % size == 0 and size % 2 == 0:
                b = b[neighbouring_pairs(len(b), size)]
        elif (
            role in ("attn_q", "attn_k")
            and self._architecture == "glm4"
            and "rope.dimension_sections" in self._keys
        ):
            raise JModelsError(
                f"jmodels cannot order the adapter's heads as this model's are; {MERGE_FIRST}"
            )
        elif is_tiled and role == "ssm_out":
            a = a[:, self._tiled_heads(a.shape[1], role)]
        elif is_tiled:
            b = b[self._tiled_heads(len(b), role)]
        yield f"{name}.weight", a, b

    def _tiled_heads(self, count: int, role: str) -> NDArray[np.intp]:
        """transformers has the value heads of one key head together, and GGUF's qwen35 deals them
        out in turn. A side that does not fit is left for the check of the shapes to refuse."""
        names = "group_count", "time_step_rank", "state_size"
        key_heads, value_heads, size = map(self._keys.section("ssm").integer, names)
        first = 2 * key_heads * size if role == "attn_qkv" else 0
        order = np.arange(count)
        if count > first and (count - first) % value_heads == 0 and value_heads % key_heads == 0:
            grouped = order[first:].reshape(key_heads, value_heads // key_heads, -1)
            order[first:] = grouped.swapaxes(0, 1).flatten()
        return order
