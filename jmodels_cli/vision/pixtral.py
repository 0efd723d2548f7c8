"""Pixtral, Mistral Small 3 and Ministral 3: a picture at its own size, a row at a time."""

import math

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.architectures.layers.rope import frequencies
from jmodels_cli.chat.pictures import Run
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Value
from jmodels_cli.files.pictures import Size
from jmodels_cli.vision import grids
from jmodels_cli.vision.blocks import COLUMN, ROW, Block, head_size, perceptron, project
from jmodels_cli.vision.encoder import CLIP_MEAN, CLIP_STD, Encoder, by_channel

BASE = 10000


class Pixtral(Encoder):
    ARCHITECTURES = "llama", "mistral3"
    RESAMPLING = "BICUBIC"
    MERGE = 1
    LAST_MATRIX = "mm.2"
    TOKEN = "[IMG_END]"
    USUAL_STATISTICS = CLIP_MEAN, CLIP_STD
    USUAL_EPSILON = 1e-5

    def pieces(self, size: Size, most_tokens: int | None) -> list[str | Run]:
        shrinking = max(1, max(size) / self.keys.integer("image_size", 1540))
        columns, rows = (max(1, -(-math.floor(side / shrinking) // self.unit)) for side in size)
        if most_tokens and columns * rows > most_tokens:
            columns, rows = grids.nearest_grid(size, self.unit, 0, most_tokens * self.unit**2)
        tile = self.whole(columns, rows).tile
        pieces: list[str | Run] = []
        for row in range(rows):
            pieces += Run(tile, row * columns, columns), "[IMG_BREAK]"
        return [*pieces[:-1], "[IMG_END]"]

    def build_tower(self, top: Layer) -> list[Value]:
        pairs = head_size(top) // 2
        table = frequencies(BASE, [1] * pairs)
        axes = [ROW] * (pairs // 2) + [COLUMN] * (pairs // 2)
        # llama.cpp's converter makes pairs neighbours, and Ollama's does not.
        adjacent = not self.keys.flag("rope.pairs_halves", False)
        rotation = self.graph.rotation(table[::2] + table[1::2], adjacent, axes=axes)
        uses_gelu = self.file.metadata.flag("clip.use_gelu", False)
        block = Block("exact_gelu" if uses_gelu else "silu", is_rms=True, rotation=rotation)
        self.weights.skip("v.token_embd.img_break")  # The model has that token itself.

        x = top.norm(self.embed_patches(top, has_positions=False), "v.pre_ln")
        for layer in self.layers:
            block(layer, x)
        return [top.norm(x, "mm.input_norm") if "mm.patch_merger.weight" in top else x]

    def joined(self, patches: Floats) -> Floats:
        return by_channel(patches)

    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        [x] = inputs
        if "mm.patch_merger.weight" in top:
            x = project(top, x, "mm.patch_merger")
        return [perceptron(top, x, "mm.1", "mm.2")]
