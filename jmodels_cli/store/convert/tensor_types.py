"""Chooses each tensor's type. The mixes of K-quants are llama-quantize's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType

# A K-quant needs a width that 256 divides. Any other matrix takes these types instead.
NARROW = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
LAYERS_OF_70B = 80
EXPERTS_OF_MIXTRAL = 8

# Readers take these as floats, though they have two sides. Other media's encoders are left alone.
_NOT_QUANTIZED = re.compile(
    r"_norm\.|ffn_gate_inp\.|position_embd|token_types|^cls\.|per_layer_model_proj|conv(1d)?\.|^(v|a|mm)\."
)
_VALUES = re.compile(r"blk\.(\d+)\.attn_(v|qkv)\.weight")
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

    def types(self, shapes: Shapes) -> dict[str, GGMLQuantizationType]:
        """Returns a type for each of the tensors that are matrices."""
        head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
        values = sorted(int(match[1]) for match in map(_VALUES.fullmatch, shapes) if match)
        kind, types = self.choice.removesuffix("_M"), {}
        for name, shape in shapes.items():
            if len(shape) > 1 and name.endswith(".weight") and not _NOT_QUANTIZED.search(name):
                wanted = kind
                if kind in NARROW:
                    wanted = "Q6_K" if name == head else self._in_mix(name, kind, values)
                types[name] = _fitting(wanted, shape[-1])
        return types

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
