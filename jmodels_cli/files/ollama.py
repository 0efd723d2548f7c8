"""Corrects files from Ollama's library, whose keys and tensor names differ from llama.cpp's."""

import re
from typing import Any

import numpy as np

Keys = dict[str, Any]
Tensors = dict[str, Any]  # Only their names and shapes matter here.

RENAMED = {
    re.compile(r"ssm_dt$"): "ssm_dt.bias",
    re.compile(r"ffn_gate_inp\.per_expert_scale$"): "ffn_down_exps.scale",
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

# Ollama keeps templates outside the file. Gemma 3 has no system turn, and reads it as the user's.
GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}<start_of_turn>"
    "{{ 'model' if message.role == 'assistant' else 'user' }}\n{% endif %}"
    "{% if message.role == 'system' %}{{ message.content }}\n\n"
    "{% else %}{{ message.content | trim }}<end_of_turn>\n{% endif %}"
    "{% endfor %}<start_of_turn>model\n{{ '' }}"
)
GEMMA4_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{{ message.content | trim }}<turn|>\n{% endfor %}<|turn>model\n{{ '' }}"
)


def standardize(keys: Keys, tensors: Tensors) -> None:
    """Rewrites such a file's keys and names as llama.cpp's converter has them."""
    for pattern, replacement in RENAMED.items():
        for name in list(filter(pattern.search, tensors)):
            tensors[pattern.sub(replacement, name)] = tensors.pop(name)
    fixes = {"gemma3": _gemma3, "gemma4": _gemma4, "lfm2": _lfm2, "llama": _llama}
    if fix := fixes.get(str(keys.get("general.architecture"))):
        fix(keys, tensors)


def _gemma3(keys: Keys, tensors: Tensors) -> None:
    epsilon = "gemma3.attention.layer_norm_rms_epsilon"
    has_vision = any(name.startswith(("v.", "mm.")) for name in tensors)
    if epsilon in keys and not has_vision and not keys.keys() & GEMMA3_MARKS:
        return
    keys.setdefault(epsilon, 1e-6)
    keys.setdefault("gemma3.rope.freq_base", keys.pop("gemma3.rope.global.freq_base", 1e6))
    keys.setdefault("gemma3.rope.freq_base_swa", keys.pop("gemma3.rope.local.freq_base", 1e4))
    keys.setdefault("tokenizer.chat_template", GEMMA3_TEMPLATE)
    context = keys.get("gemma3.context_length")
    if isinstance(context, int) and context >= GEMMA3_SCALED_CONTEXT:
        keys.setdefault("gemma3.rope.scaling.factor", 8)
    # The token that stands for an image has no embedding.
    for name in "tokens", "scores", "token_type":
        values = keys.get(f"tokenizer.ggml.{name}")
        if isinstance(values, list | np.ndarray) and "token_embd.weight" in tensors:
            keys[f"tokenizer.ggml.{name}"] = values[: tensors["token_embd.weight"].shape[0]]


def _gemma4(keys: Keys, tensors: Tensors) -> None:
    if str(keys.get("tokenizer.ggml.model")) == "llama" and "tokenizer.ggml.merges" in keys:
        keys["tokenizer.ggml.model"] = "gemma4"
        keys.setdefault("tokenizer.chat_template", GEMMA4_TEMPLATE)


def _lfm2(keys: Keys, tensors: Tensors) -> None:
    if "output_norm.weight" in tensors and "token_embd_norm.weight" not in tensors:
        tensors["token_embd_norm.weight"] = tensors.pop("output_norm.weight")
        keys["tokenizer.ggml.pre"] = "lfm2"
        if gate := tensors.get("blk.0.ffn_gate.weight"):
            keys["lfm2.feed_forward_length"] = gate.shape[0]


def _llama(keys: Keys, tensors: Tensors) -> None:
    """Names the pre-tokenizer that the first Llama 3 files lack, Ollama's and others' alike."""
    tokens = keys.get("tokenizer.ggml.tokens")
    is_llama3 = isinstance(tokens, list) and tokens[LLAMA3_END_OF_TURN:][:1] == [b"<|eot_id|>"]
    if is_llama3 and str(keys.get("tokenizer.ggml.pre", "")) in ("", "default"):
        keys["tokenizer.ggml.pre"] = "llama-bpe"
