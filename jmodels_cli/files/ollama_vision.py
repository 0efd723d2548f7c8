"""Finds the projector that a file from Ollama's library holds beside its model."""

import re
from typing import Any

import numpy as np

from jmodels_cli.files.ollama import Keys, Tensors, rename

# These are by the architecture, as `standardize` leaves it.
PROJECTORS = {
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    "glm4": "glm4v",
    "mistral3": "pixtral",
    "qwen2vl": "qwen2.5vl_merger",
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "qwen3vl_merger"),
}
RENAMED_KEYS = {
    "attention.layer_norm_rms_epsilon": "attention.layer_norm_epsilon",
    "shortest_edge": "image_min_pixels",
}
RENAMED_TENSORS = {
    r"^v\.(patch_embedding|patch_embed|patch_conv|patch_embd_0)\.": "v.patch_embd.",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm|merger\.ln_q)\.": "v.post_ln.",
    r"^v\.encoder_norm\.": "v.pre_ln.",
    r"^v\.merger\.(linear_fc1|mlp\.0)\.": "mm.0.",
    r"^v\.merger\.(linear_fc2|mlp\.2)\.": "mm.2.",
    r"\.(layer_norm1|norm1|attn_norm)\.": ".ln1.",
    r"\.(layer_norm2|norm2|ffn_norm)\.": ".ln2.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc": ".fc",
    r"^mm\.(mm|linear)_": "mm.",
    r"^mm\.norm\.": "mm.input_norm.",
    r"\.merging_layer\.": ".",
}


def projector_within(keys: Keys, tensors: Tensors) -> tuple[Keys, Tensors] | None:
    """Returns the keys and tensors that its mmproj file would have."""
    architecture = str(keys.get("general.architecture"))
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(("v.", "mm."))}
    if architecture not in PROJECTORS or not own:
        return None
    prefix = f"{architecture}.vision."
    found: dict[str, Any] = {
        RENAMED_KEYS.get(key.removeprefix(prefix), key.removeprefix(prefix)): value
        for key, value in keys.items()
        if key.startswith(prefix)
    }
    found["projector_type"] = PROJECTORS[architecture]
    if architecture == "gemma4":
        found.setdefault("patch_size", 16)
    if architecture == "mistral3":
        found["rope.pairs_halves"] = True
        found.setdefault("spatial_merge_size", keys.get("mistral3.spatial_merge_size", 2))
    if whole_blocks := _listed(found.get("fullatt_block_indexes")):
        found["n_wa_pattern"] = whole_blocks[0] + 1
    rename(own, RENAMED_TENSORS)
    for ordinal, block in enumerate(_listed(found.get("deepstack_visual_indexes"))):
        rename(own, {re.escape(f"v.deepstack_merger.{ordinal}."): f"v.deepstack.{block}."})
    clip = {f"clip.vision.{key}": value for key, value in found.items()}
    return clip | {"general.architecture": "clip"}, own


def _listed(value: object) -> list[int]:
    is_integers = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    return list(map(int, np.asarray(value)[:1024])) if is_integers else []
