"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a picture near its own size, with RoPE by row and column."""

import re
from abc import ABC
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.chat.pictures import Run, Tile
from jmodels_cli.engine.ops import Value
from jmodels_cli.files.pictures import Size
from jmodels_cli.vision import grids
from jmodels_cli.vision.blocks import Block, axial_rotation, layer_norm, perceptron
from jmodels_cli.vision.encoder import CLIP_MEAN, CLIP_STD, Encoder
from jmodels_cli.vision.siglip import SigLip

BASE = 10000
# Most files give no limit. Their makers' is 16,384 tokens, which takes a CPU a quarter of an hour.
USUAL_MOST_TOKENS = 4096


class OwnSize(Encoder, ABC):
    RESAMPLING = "BICUBIC"
    MERGE = 2
    LAST_MATRIX = "mm.2"
    HAS_AXES = True
    LEAST_TOKENS: ClassVar[int]
    MARKERS = "<|vision_start|>", "<|vision_end|>"

    def pieces(self, size: Size, most_tokens: int | None) -> list[str | Run]:
        area = self.unit**2
        least = self.keys.integer("image_min_pixels", self.LEAST_TOKENS * area, most=1 << 32)
        most = self.keys.integer("image_max_pixels", USUAL_MOST_TOKENS * area, most=1 << 32)
        grid = grids.nearest_grid(
            size, self.unit, least, most_tokens * area if most_tokens else most
        )
        return [self.MARKERS[0], self.whole(*grid), self.MARKERS[1]]


class Qwen25(OwnSize):
    """Most blocks attend within square windows."""

    ARCHITECTURES = ("qwen2vl",)
    LEAST_TOKENS = 4
    USUAL_STATISTICS = CLIP_MEAN, CLIP_STD

    def build_tower(self, top: Layer) -> list[Value]:
        block = Block("silu", is_rms=True, rotation=axial_rotation(top, BASE))
        period = self.keys.integer("n_wa_pattern", 8, least=0)
        x = self.embed_patches(top, has_positions=False)
        for layer in self.layers:
            cache = block(layer, x)
            if period and (layer.index + 1) % period:
                self.windowed.append(cache)
        return [top.norm(x, "v.post_ln")]

    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        return [perceptron(top, inputs[0], "mm.0", "mm.2")]

    def windows(self, tile: Tile) -> list[NDArray[np.intp]]:
        side = max(1, self.keys.integer("window_size", 112) // self.unit)
        tokens = np.arange(tile.tokens).reshape(tile.rows, tile.columns)
        return [
            tokens[top : top + side, left : left + side].ravel()
            for top in range(0, tile.rows, side)
            for left in range(0, tile.columns, side)
        ]


class Qwen3(OwnSize, SigLip):
    """Each block that has a DeepStack merger gives the language model a further vector."""

    ARCHITECTURES = "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"
    LEAST_TOKENS = 64
    TAPS = staticmethod(grids.aligned_corners)

    @property
    def vector_widths(self) -> list[int]:
        return super().vector_widths * (1 + len(self._deep_blocks))

    @property
    def _deep_blocks(self) -> list[int]:
        merger = re.compile(r"v\.deepstack\.(\d{1,4})\.fc1\.weight")
        blocks = [int(match[1]) for match in map(merger.fullmatch, self.file.tensors) if match]
        return sorted(block for block in blocks if block < self.block_count)

    def build_tower(self, top: Layer) -> list[Value]:
        block = Block("gelu", rotation=axial_rotation(top, BASE))
        x = self.embed_with_positions(top)
        deep_blocks = self._deep_blocks
        copies = []
        for layer in self.layers:
            block(layer, x)
            if layer.index in deep_blocks:
                copies.append(self.graph.multiply(x))
        return [block.norm(top, x, "v.post_ln"), *copies]

    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        parts = [perceptron(top, inputs[0], "mm.0", "mm.2")]
        for index, x in zip(self._deep_blocks, inputs[1:], strict=True):
            stem = f"v.deepstack.{index}"
            y = layer_norm(top, x, f"{stem}.norm", self.epsilon)
            parts.append(perceptron(top, y, f"{stem}.fc1", f"{stem}.fc2"))
        return parts
