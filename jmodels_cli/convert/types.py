"""Which type each tensor gets. Q4_K_M, Q5_K_M and Q6_K are llama-quantize's mixes."""

import re

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from jmodels_cli.convert.config import Config

# For a matrix whose width a K-quant's 256 does not divide.
NARROW = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
LAYERS_OF_70B = 80


def tensor_type(
    name: str, shape: tuple[int, ...], choice: str, config: Config, head: str
) -> GGMLQuantizationType:
    """`head` names the tensor that gives the logits."""
    if len(shape) == 1 or name == "position_embd.weight":
        return GGMLQuantizationType.F32
    kind = choice.removesuffix("_M")
    if kind in NARROW:
        kind = "Q6_K" if name == head else _in_mix(name, kind, config)
    for fallback in kind, NARROW.get(kind, kind):
        if shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[fallback]][0] == 0:
            return GGMLQuantizationType[fallback]
    return GGMLQuantizationType.F16


def _in_mix(name: str, kind: str, config: Config) -> str:
    """Values and the way back from the feed-forward block matter most. They get six bits in the
    first and last eighth of the layers, and in every third one between."""
    if not (match := re.fullmatch(r"blk\.(\d+)\.(attn_v|attn_qkv|ffn_down)\.weight", name)):
        return kind
    layer, count = int(match[1]), config.layers
    if not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2:
        return "Q6_K"
    is_70b = count == LAYERS_OF_70B and config.kv_heads < config.heads
    return "Q5_K" if is_70b and match[2] == "attn_v" and kind == "Q4_K" else kind
