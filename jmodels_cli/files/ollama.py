"""Corrects files from Ollama's library, whose keys and tensor names differ from llama.cpp's."""

import base64
import binascii
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from jmodels_cli.errors import JModelsError
from jmodels_cli.files import stand_ins

Keys = dict[str, Any]
Tensors = dict[str, Any]  # Only their names and shapes matter here.

ARCHITECTURES = {
    "glm4moelite": "deepseek2",
    "glmocr": "glm4",
    "gptoss": "gpt-oss",
    "qwen25vl": "qwen2vl",
}
# These follow the architecture's name.
RENAMED_KEYS = {
    "mrope_sections": "rope.dimension_sections",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale": "rope.scaling.yarn_mscale",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
RENAMED_TENSORS = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
    r"\.ffn_latent_in\.": ".ffn_latent_down.",
    r"\.ffn_latent_out\.": ".ffn_latent_up.",
    r"\.post_attn_norm\.": ".post_attention_norm.",
    r"\.post_ffn_norm\.": ".post_ffw_norm.",
    r"\.ssm_dt$": ".ssm_dt.bias",
}
GEMMA3_MARKS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
GEMMA3_SCALED_CONTEXT = 131072
LLAMA3_END_OF_TURN = 128009


def standardize(keys: Keys, tensors: Tensors) -> None:
    """Rewrites such a file's keys and names as llama.cpp's converter has them."""
    name = keys.get("general.architecture")
    if not isinstance(name, str):
        return
    rename(tensors, RENAMED_TENSORS)
    if fix := _FIXES.get(name):
        fix(keys, tensors)
    if name in ARCHITECTURES:
        _set_architecture(keys, ARCHITECTURES[name])
    prefix = keys["general.architecture"]
    for old, new in RENAMED_KEYS.items():
        if f"{prefix}.{old}" in keys:
            keys.setdefault(f"{prefix}.{new}", keys.pop(f"{prefix}.{old}"))


def rename(tensors: Tensors, changes: dict[str, str]) -> None:
    """A tensor whose new name is taken keeps its own, and so is refused as unknown."""
    for pattern, replacement in changes.items():
        for name in list(filter(re.compile(pattern).search, tensors)):
            if (new := re.sub(pattern, replacement, name)) not in tensors:
                tensors[new] = tensors.pop(name)


def _set_architecture(keys: Keys, name: str) -> None:
    old = f"{keys['general.architecture']}."
    for key in [key for key in keys if key.startswith(old)]:
        keys[f"{name}.{key.removeprefix(old)}"] = keys.pop(key)
    keys["general.architecture"] = name


def _has_vision(tensors: Tensors) -> bool:
    return any(name.startswith(("v.", "mm.")) for name in tensors)


def _lacks_splitter(keys: Keys) -> bool:
    return str(keys.get("tokenizer.ggml.pre", "")) in ("", "default")


def _rows(tensors: Tensors, ending: str) -> int | None:
    """Returns the rows of the first matrix whose name ends so."""
    shapes = (tensor.shape for name, tensor in tensors.items() if name.endswith(ending))
    return next((shape[-2] for shape in shapes if len(shape) > 1), None)


def _bert(keys: Keys, tensors: Tensors) -> None:
    """arctic-embed2 has its rules of normalization in base64, a character to a string."""
    if isinstance(characters := keys.get("tokenizer.ggml.precompiled_charsmap"), list):
        with suppress(binascii.Error):
            table = base64.b64decode(b"".join(characters), validate=True)
            keys["tokenizer.ggml.precompiled_charsmap"] = np.frombuffer(table, np.uint8)


def _gemma3(keys: Keys, tensors: Tensors) -> None:
    epsilon = "gemma3.attention.layer_norm_rms_epsilon"
    is_encoder = "dense.0.weight" in tensors
    is_marked = _has_vision(tensors) or keys.keys() & GEMMA3_MARKS
    if epsilon in keys and not is_marked and not is_encoder:
        return
    keys.setdefault(epsilon, 1e-6)
    keys.setdefault("gemma3.rope.freq_base", keys.pop("gemma3.rope.global.freq_base", 1e6))
    keys.setdefault("tokenizer.ggml.add_space_prefix", False)
    # The token that stands for an image has no embedding.
    for name in "tokens", "scores", "token_type":
        values = keys.get(f"tokenizer.ggml.{name}")
        if isinstance(values, list | np.ndarray) and "token_embd.weight" in tensors:
            keys[f"tokenizer.ggml.{name}"] = values[: tensors["token_embd.weight"].shape[0]]
    if is_encoder:
        rename(tensors, {r"^dense\.0": "dense_2", r"^dense\.1": "dense_3", "^norm": "output_norm"})
        keys.setdefault("gemma3.pooling_type", 1)
        _set_architecture(keys, "gemma-embedding")
        return
    keys.setdefault("tokenizer.chat_template", stand_ins.gemma3())
    context = keys.get("gemma3.context_length")
    if isinstance(context, int) and context >= GEMMA3_SCALED_CONTEXT:
        keys.setdefault("gemma3.rope.scaling.factor", 8)


def _gemma4(keys: Keys, tensors: Tensors) -> None:
    if str(keys.get("tokenizer.ggml.model")) == "llama" and "tokenizer.ggml.merges" in keys:
        keys["tokenizer.ggml.model"] = "gemma4"
        is_small = "per_layer_token_embd.weight" in tensors
        keys.setdefault("tokenizer.chat_template", stand_ins.gemma4(is_small))


def _glm4moelite(keys: Keys, tensors: Tensors) -> None:
    """It has a head's own sizes in the plain keys, and the latent's in the others."""
    for kind in "key", "value":
        keys.pop(f"glm4moelite.attention.{kind}_length_mla", None)
    keys["tokenizer.ggml.pre"] = "glm4"


def _glmocr(keys: Keys, tensors: Tensors) -> None:
    keys["tokenizer.ggml.pre"] = "chatglm-bpe"


def _gptoss(keys: Keys, tensors: Tensors) -> None:
    if any("ffn_gate_up_exps" in name for name in tensors):  # Its rows alternate.
        raise JModelsError("the file is Ollama's first gpt-oss; run `ollama pull` again")
    rename(tensors, {r"\.ffn_norm\.": ".post_attention_norm."})
    if hidden := _rows(tensors, "ffn_gate_exps.weight"):
        keys.setdefault("gptoss.expert_feed_forward_length", hidden)
    keys.setdefault("gptoss.rope.scaling.type", "yarn")
    keys["tokenizer.ggml.pre"] = "gpt-4o"


def _lfm2(keys: Keys, tensors: Tensors) -> None:
    if "output_norm.weight" in tensors and "token_embd_norm.weight" not in tensors:
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
        keys["tokenizer.ggml.pre"] = "lfm2"
        if gate := tensors.get("blk.0.ffn_gate.weight"):
            keys["lfm2.feed_forward_length"] = gate.shape[0]


def _llama(keys: Keys, tensors: Tensors) -> None:
    """Names the pre-tokenizer that the first Llama 3 files lack, Ollama's and others' alike."""
    tokens = keys.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list) or len(tokens) <= LLAMA3_END_OF_TURN:
        return
    if tokens[LLAMA3_END_OF_TURN] == b"<|eot_id|>" and _lacks_splitter(keys):
        keys["tokenizer.ggml.pre"] = "llama-bpe"


def _mistral3(keys: Keys, tensors: Tensors) -> None:
    if _lacks_splitter(keys):
        keys["tokenizer.ggml.pre"] = "tekken"


def _nemotron(keys: Keys, tensors: Tensors) -> None:
    if size := _rows(tensors, "ffn_latent_down.weight"):
        keys.setdefault(f"{keys['general.architecture']}.moe_latent_size", size)
    if keys["general.architecture"] == "nemotron_h_omni":
        _set_architecture(keys, "nemotron_h_moe")


def _qwen3vl(keys: Keys, tensors: Tensors) -> None:
    name = keys["general.architecture"]
    if not _has_vision(tensors):
        return
    deep_layers = sum(bool(re.fullmatch(r"v\.deepstack.*fc1\.weight", t)) for t in tensors)
    keys.setdefault(f"{name}.n_deepstack_layers", deep_layers)
    if not any("section" in key for key in keys):
        keys[f"{name}.rope.dimension_sections"] = np.array([24, 20, 20])


_FIXES: dict[str, Callable[[Keys, Tensors], None]] = {
    "bert": _bert,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm4moelite,
    "glmocr": _glmocr,
    "gptoss": _gptoss,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "nemotron_h_moe": _nemotron,
    "nemotron_h_omni": _nemotron,
    "qwen3vl": _qwen3vl,
    "qwen3vlmoe": _qwen3vl,
}
