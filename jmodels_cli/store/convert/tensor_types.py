"""Chooses each tensor's type. The mixes are llama-quantize's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

# A K-quant needs a width that 256 divides. Any other matrix takes these types instead.
NARROW = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
GUIDED_CHOICES = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K"
UNMIXED = "F32", "F16", "BF16", "Q8_0"
LAYERS_OF_70B = 80
EXPERTS_OF_MIXTRAL = 8

# Readers take these as floats, though they have two sides. Other media's encoders are left alone.
_NOT_QUANTIZED = re.compile(
    r"_norm\.|ffn_gate_inp\.|position_embd|token_types|^cls\.|per_layer_model_proj|conv(1d)?\.|^(v|a|mm)\."
    r"|_(clip|query|rel_bias|inp_shexp)\."
)
_VALUES = re.compile(r"blk\.(\d+)\.attn_(v|qkv|qkv_gate|kv_b)\.weight")
_DOWN = re.compile(r"blk\.(\d+)\.ffn_down\w*\.weight")

Shapes = Mapping[str, tuple[int, ...]]


def file_type(choice: str) -> LlamaFileType:
    irregular = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}
    return LlamaFileType[irregular.get(choice, f"MOSTLY_{choice}")]


@dataclass(frozen=True)
class Mix:
    """One of CONVERT_TYPES, for a model of some size."""

    choice: str
    layers: int
    shares_kv_heads: bool
    experts: int = 0
    is_guided: bool = False

    def types(self, shapes: Shapes) -> dict[str, GGMLQuantizationType]:
        """Returns a type for each of the tensors that are matrices."""
        head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
        values = sorted(int(match[1]) for match in map(_VALUES.fullmatch, shapes) if match)
        types = {}
        for name, shape in shapes.items():
            if len(shape) > 1 and name.endswith(".weight") and not _NOT_QUANTIZED.search(name):
                types[name] = _fitting(self._wanted(name, name == head, values), shape[-1])
        return types

    def _wanted(self, name: str, is_head: bool, value_layers: list[int]) -> str:
        kind = self.choice.removesuffix("_M")
        if kind in UNMIXED:
            return kind
        if kind == "MXFP4" and self.experts:
            return kind if "_exps." in name else "Q8_0"
        if is_head:
            return "Q6_K"
        if kind in NARROW:
            return self._in_mix(name, kind, value_layers)
        if kind.startswith("TQ") and not name.startswith("blk."):
            return "Q4_K"  # A ternary model's embeddings are not ternary.
        down = _DOWN.fullmatch(name)
        if self.is_guided and kind.endswith("_0") and down and int(down[1]) < self.layers // 8:
            return kind.replace("_0", "_1")
        return kind

    def _in_mix(self, name: str, kind: str, value_layers: list[int]) -> str:
        """The value and down projections matter most, and get more bits."""
        if self.experts == EXPERTS_OF_MIXTRAL and kind != "Q6_K":
            if re.search(r"attn_(k|v|qkv)\.", name):
                return "Q8_0"
            if "attn_output." in name:
                return "Q5_K"
        if match := _DOWN.fullmatch(name):
            return "Q6_K" if _gets_more_bits(int(match[1]), self.layers) else kind
        if not (match := _VALUES.fullmatch(name)):
            return kind
        if _gets_more_bits(value_layers.index(int(match[1])), len(value_layers)):
            return "Q6_K"
        is_70b = self.layers == LAYERS_OF_70B and self.shares_kv_heads
        return "Q5_K" if is_70b and match[2] == "v" and kind == "Q4_K" else kind


def _gets_more_bits(index: int, count: int) -> bool:
    """The first and last eighth do, and every third one between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _fitting(wanted: str, columns: int) -> GGMLQuantizationType:
    for name in wanted, NARROW.get(wanted, wanted):
        if columns % GGML_QUANT_SIZES[GGMLQuantizationType[name]][0] == 0:
            return GGMLQuantizationType[name]
    return GGMLQuantizationType.F16
