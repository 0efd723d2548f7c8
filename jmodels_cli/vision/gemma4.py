"""Gemma 4: a picture is scaled, up or down, to a number of tokens. The unified models have no
blocks, and take a token's pixels as one patch."""

import math
from abc import ABC
from functools import cached_property

import numpy as np

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.chat.pictures import Run, Tile
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Value
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.pictures import Size
from jmodels_cli.vision import grids
from jmodels_cli.vision.blocks import (
    COLUMN,
    ROW,
    Block,
    axial_rotation,
    head_size,
    layer_norm,
    project,
)
from jmodels_cli.vision.encoder import PATCHES, POSITIONS, Encoder, Places, averaged

BUDGETS = 70, 140, 280, 560, 1120  # The models were trained on these numbers of tokens.
USUAL_BUDGET = 280
BASE = 100


class _Budgeted(Encoder, ABC):
    ARCHITECTURES = ("gemma4",)
    RESAMPLING = "BICUBIC"
    MERGE = 3
    LAST_MATRIX = "mm.input_projection"
    USUAL_STATISTICS = (0,) * 3, (1,) * 3

    def pieces(self, size: Size, most_tokens: int | None) -> list[str | Run]:
        most = most_tokens or USUAL_BUDGET
        budget = max((budget for budget in BUDGETS if budget <= most), default=most)
        growth = math.sqrt(budget * self.unit**2 / (size[0] * size[1]))
        columns, rows = (math.floor(growth * side / self.unit) for side in size)
        return ["<|image>", self.whole(*grids.within(columns, rows, budget)), "<image|>"]

    def read_positions(self) -> None:
        """There is a table for x and then one for y. Only the rows in use are ever read."""
        name = "v.position_embd.weight"
        count = self.weights.rows_of(name)
        self._tables = self.weights.mapped(name, 2, count, self.width)

    def positions(self, tile: Tile, places: Places) -> Floats:
        count = len(self._tables.rows) // 2
        if (longest := int(places.max()) + 1) > count:
            raise JModelsError(f"the picture is {longest} patches long, and the limit is {count}")
        across = self._tables.dequantize(slice(0, longest))
        down = self._tables.dequantize(slice(count, count + longest))
        result: Floats = across[places[:, COLUMN]] + down[places[:, ROW]]
        return result

    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        return [project(top, top.bare_norm(inputs[0]), self.LAST_MATRIX)]


class Gemma4(_Budgeted):
    @cached_property
    def levels(self) -> Floats:
        return np.asarray(2 * (super().levels - np.float32(0.5)), np.float32)

    def build_tower(self, top: Layer) -> list[Value]:
        # Each half of a head pairs within itself. In this order, the head's halves pair instead.
        order = np.arange(head_size(top)).reshape(2, 2, -1).swapaxes(0, 1).ravel()
        rotation = axial_rotation(top, BASE, (COLUMN, ROW))
        block = Block(
            "gelu",
            is_rms=True,
            rotation=rotation,
            scale=1,
            normalizes_values=True,
            head_order=order,
        )
        self.read_positions()
        self._standard: list[Floats] = []
        if "v.std_bias" in top:
            self._standard = [top.floats(f"v.std_{name}", self.width) for name in ("bias", "scale")]
        x = self.embed_patches(top, has_positions=True)
        for layer in self.layers:
            block(layer, x)
        return [x]

    def joined(self, patches: Floats) -> Floats:
        pooled = averaged(patches) * np.float32(math.sqrt(self.width))
        if not self._standard:
            return pooled
        bias, scale = self._standard
        return (pooled - bias) * scale


class Gemma4Unified(_Budgeted):
    REACH = "whole_span"

    def __init__(self, file: GGUFFile, policy: str) -> None:
        super().__init__(file, policy)
        self.patch = self.unit
        self.merge = 1

    def build_tower(self, top: Layer) -> list[Value]:
        self.read_positions()
        x = layer_norm(top, self.graph.input(PATCHES, 3 * self.patch**2), "v.patch_norm.1")
        x = layer_norm(top, top.project(x, "v.patch_embd"), "v.patch_norm.2")
        x = self.graph.multiply(x, addend=self.graph.input(POSITIONS, self.width))
        return [layer_norm(top, x, "v.patch_norm.3")]
