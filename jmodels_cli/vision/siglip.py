"""SigLIP, which several families share: layer norms, biases, and a square of learned positions."""

from abc import ABC

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.chat.pictures import Tile
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Value
from jmodels_cli.vision import grids
from jmodels_cli.vision.blocks import Block
from jmodels_cli.vision.encoder import Encoder, Places


class SigLip(Encoder, ABC):
    TAPS = staticmethod(grids.antialiased)  # It stretches the positions to a tile of another size.

    def embed_with_positions(self, top: Layer) -> Value:
        self._grid = grids.square(self.table("v.position_embd.weight", self.width))
        return self.embed_patches(top, has_positions=True)

    def build_tower(self, top: Layer) -> list[Value]:
        block = Block("gelu")
        x = self.embed_with_positions(top)
        for layer in self.layers:
            block(layer, x)
        return [block.norm(top, x, "v.post_ln")]

    def positions(self, tile: Tile, places: Places) -> Floats:
        grid = self._grid
        shape = tile.rows * self.merge, tile.columns * self.merge
        if shape != grid.shape[:2]:
            grid = grids.stretched(grid, *shape, self.TAPS)
        return grid[places[:, 1], places[:, 2]]
