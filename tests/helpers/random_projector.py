"""Writes projectors with seeded random weights, laid out as llama.cpp's converter lays them out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, TokenType

from jmodels_cli.files.tensor_types import BLOCKS
from random_model import PERIOD, Encoder, Floats, write_file
from shapes import Sizes

# The special tokens around each kind's pictures.
MARKERS = {
    "idefics3": ("<fake_token_around_image>", "<global-img>"),
    "gemma3": ("<start_of_image>", "<end_of_image>"),
    "lfm2": ("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"),
    "glm4v": ("<|begin_of_image|>", "<|end_of_image|>"),
    "pixtral": ("[IMG_BREAK]", "[IMG_END]"),
    **dict.fromkeys(("gemma4v", "gemma4uv"), ("<|image>", "<image|>")),
    **dict.fromkeys(("qwen2.5vl_merger", "qwen3vl_merger"), ("<|vision_start|>", "<|vision_end|>")),
}
SIGLIP = "idefics3", "gemma3", "lfm2", "qwen3vl_merger"
GEMMA4_POSITIONS = 1120


@dataclass(frozen=True)
class TowerShape:
    kind: str
    blocks: int
    width: int
    feed_forward: int
    heads: int
    patch: int
    merge: int
    image_size: int
    text_width: int
    keys: dict[str, Any] = field(default_factory=dict)  # These follow `clip.vision.`.
    deep_blocks: tuple[int, ...] = ()

    def all_keys(self) -> dict[str, Any]:
        is_gemma4 = self.kind.startswith("gemma4")
        has_scale = is_gemma4 or self.kind in ("idefics3", "gemma3", "lfm2")
        own = {
            "block_count": self.blocks,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "projection_dim": self.text_width,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": 1e-6,
            "image_size": self.image_size,
            "patch_size": self.patch,
            "projector.scale_factor" if has_scale else "spatial_merge_size": self.merge,
            "image_mean": [0.0 if is_gemma4 else 0.5] * 3,
            "image_std": [1.0 if is_gemma4 else 0.5] * 3,
            **self.keys,
        }
        activation = "gelu" if is_gemma4 or self.kind in SIGLIP else "silu"
        return {
            "general.architecture": "clip",
            "clip.has_vision_encoder": True,
            "clip.projector_type": self.kind,
            f"clip.use_{activation}": True,
            **{f"clip.vision.{key}": value for key, value in own.items()},
        }


def add_markers(keys: dict[str, Any], kind: str) -> None:
    """Gives a random model a projector's special tokens, in place of its last ones."""
    for index, marker in enumerate(MARKERS[kind], 1):
        keys["tokenizer.ggml.tokens"][-index] = marker
        keys["tokenizer.ggml.token_type"][-index] = int(TokenType.CONTROL)
    if "tokenizer.ggml.merges" in keys:
        known = set(keys["tokenizer.ggml.tokens"])
        merges = keys["tokenizer.ggml.merges"]
        merges[:] = [merge for merge in merges if merge.replace(" ", "") in known]


def write_projector(
    path: Path,
    shape: TowerShape,
    encode: Encoder,
    edit: Callable[[dict[str, Any], dict[str, Floats]], object] | None = None,
) -> Path:
    """`edit` may change the keys and tensors before they are written."""

    def stored(name: str, values: Floats) -> Any:
        if values.ndim > 2:
            return values, GGMLQuantizationType.F32
        kind = encode(name, np.ones((1, 256), np.float32))[1]
        if values.shape[-1] % BLOCKS[kind][0]:
            return values.astype(np.float16), GGMLQuantizationType.F16
        return encode(name, values)

    keys, tensors = shape.all_keys(), dict(_random_tensors(shape))
    if edit:
        edit(keys, tensors)
    return write_file(path, keys, tensors.items(), stored)


def _random_tensors(shape: TowerShape) -> Iterator[tuple[str, Floats]]:
    random = np.random.RandomState(1)
    sizes = _ends(shape)
    for index in range(shape.blocks):
        sizes |= {f"v.blk.{index}.{name}": size for name, size in _block(shape).items()}
    for name, size in sizes.items():
        low, high = 0.5, 1.5
        if name.endswith("bias") or "position_embd" in name:
            low, high = -0.3, 0.3
        elif len(size) > 1:
            high = math.sqrt(3 / math.prod(size[1:]))
            low = -high
        elif shape.kind == "gemma4v" and "attn_q_norm" in name:  # It has no other attention scale.
            low, high = 0.1, 0.2
        values = random.uniform(low, high, min(math.prod(size), PERIOD)).astype(np.float32)
        yield name, np.resize(values, size)


def _part(name: str, *size: int, bias: bool = True) -> Sizes:
    return {f"{name}.weight": size} | ({f"{name}.bias": size[:1]} if bias else {})


def _block(shape: TowerShape) -> Sizes:
    kind, width, hidden = shape.kind, shape.width, shape.feed_forward
    bias = kind not in ("gemma4v", "pixtral")
    sizes = _part("attn_out", width, width, bias=bias)
    if kind in ("qwen3vl_merger", "glm4v"):
        sizes |= _part("attn_qkv", 3 * width, width)
    else:
        for name in "qkv":
            sizes |= _part(f"attn_{name}", width, width, bias=bias)
    sizes |= _part("ffn_up", hidden, width, bias=bias) | _part("ffn_down", width, hidden, bias=bias)
    if kind not in SIGLIP:
        sizes |= _part("ffn_gate", hidden, width, bias=bias)
    for name in "ln1", "ln2", *(("attn_post_norm", "ffn_post_norm") if kind == "gemma4v" else ()):
        sizes |= _part(name, width, bias=kind in SIGLIP)
    for name in ("attn_q_norm", "attn_k_norm") if kind in ("gemma4v", "glm4v") else ():
        sizes |= _part(name, width // shape.heads, bias=False)
    return sizes


def _ends(shape: TowerShape) -> Sizes:
    """Returns all that lies before and after the blocks."""
    kind, width, out = shape.kind, shape.width, shape.text_width
    kernel = width, 3, shape.patch, shape.patch
    joined = width * shape.merge**2
    sizes = _part("v.patch_embd", *kernel, bias=kind in (*SIGLIP, "glm4v"))
    if kind in SIGLIP:
        sizes["v.position_embd.weight"] = (shape.image_size // shape.patch) ** 2, width
    if kind not in ("gemma4v", "gemma4uv", "pixtral"):
        sizes |= _part("v.post_ln", width, bias=kind in SIGLIP)
    if kind.startswith(("qwen", "glm")):
        sizes["v.patch_embd.weight.1"] = kernel
    if kind.startswith("qwen"):
        sizes |= _part("mm.0", joined, joined) | _part("mm.2", out, joined)
    for index in shape.deep_blocks:
        stem = f"v.deepstack.{index}"
        sizes |= _part(f"{stem}.norm", joined) | _part(f"{stem}.fc1", joined, joined)
        sizes |= _part(f"{stem}.fc2", out, joined)
    if kind.startswith("gemma4"):
        sizes["v.position_embd.weight"] = 2, GEMMA4_POSITIONS, width
        sizes["mm.input_projection.weight"] = out, width
    if kind == "gemma4uv":
        pixels = 3 * (shape.patch * shape.merge) ** 2
        sizes |= _part("v.patch_embd", width, pixels) | _part("v.patch_norm.1", pixels)
        sizes |= _part("v.patch_norm.2", width) | _part("v.patch_norm.3", width)
    elif kind == "idefics3":
        sizes["mm.model.fc.weight"] = out, joined
    elif kind == "gemma3":
        sizes |= {"mm.soft_emb_norm.weight": (width,), "mm.input_projection.weight": (width, out)}
    elif kind == "lfm2":
        sizes |= _part("mm.input_norm", joined) | _part("mm.1", out, joined)
        sizes |= _part("mm.2", out, out)
    elif kind == "pixtral":
        sizes |= dict.fromkeys(("v.pre_ln.weight", "mm.input_norm.weight"), (width,))
        sizes |= {"mm.patch_merger.weight": (width, joined), "v.token_embd.img_break": (out,)}
        sizes |= {"mm.1.weight": (out, width), "mm.2.weight": (out, out)}
    elif kind == "glm4v":
        sizes |= _part("mm.patch_merger", out, width, shape.merge, shape.merge)
        sizes |= _part("mm.post_norm", out) | {"mm.model.fc.weight": (out, out)}
        sizes |= dict.fromkeys(("mm.up.weight", "mm.gate.weight"), (3 * out, out))
        sizes["mm.down.weight"] = out, 3 * out
    return sizes
