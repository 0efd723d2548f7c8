"""LFM2-VL: a small picture at its own size, and a large one as tiles and a thumbnail."""

from itertools import product

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.chat.pictures import Run
from jmodels_cli.engine.ops import Value
from jmodels_cli.files.pictures import Size
from jmodels_cli.vision import grids
from jmodels_cli.vision.blocks import layer_norm, perceptron
from jmodels_cli.vision.siglip import SigLip

LEAST_TOKENS, MOST_TOKENS = 64, 256  # These are for a picture that is not tiled.
TILE_SIDE = 16  # In tokens.
MOST_TILES = 10


class Lfm2(SigLip):
    ARCHITECTURES = "lfm2", "lfm2moe"
    RESAMPLING = "BILINEAR"
    MERGE = 2
    LAST_MATRIX = "mm.2"

    def pieces(self, size: Size, most_tokens: int | None) -> list[str | Run]:
        area = self.unit**2
        budget = min(MOST_TOKENS, most_tokens or MOST_TOKENS)
        whole = self.whole(*grids.nearest_grid(size, self.unit, LEAST_TOKENS * area, budget * area))
        most_tiles = MOST_TILES
        if most_tokens:
            most_tiles = min(most_tiles, (most_tokens - whole.count) // TILE_SIDE**2)
        width, height = (max(self.patch, round(side / self.unit) * self.unit) for side in size)
        if width * height <= 2 * MOST_TOKENS * area or most_tiles < 2:
            return ["<|image_start|>", whole, "<|image_end|>"]

        pixels = TILE_SIDE * self.unit
        columns, rows = _nearest_tiling(size, most_tiles, pixels)
        sizes = ((columns * pixels, rows * pixels),)
        pieces: list[str | Run] = ["<|image_start|>"]
        for row, column in product(range(rows), range(columns)):
            pieces.append(f"<|img_row_{row + 1}_col_{column + 1}|>")
            pieces.append(
                self.run(sizes, column * TILE_SIDE, row * TILE_SIDE, TILE_SIDE, TILE_SIDE)
            )
        return [*pieces, "<|img_thumbnail|>", whole, "<|image_end|>"]

    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        [x] = inputs
        if "mm.input_norm.weight" in top:
            x = layer_norm(top, x, "mm.input_norm")
        return [perceptron(top, x, "mm.1", "mm.2")]


def _nearest_tiling(size: Size, most: int, pixels: int) -> Size:
    """Of tilings with the same ratio, a larger one wins if the picture would fill half of it."""
    width, height = size
    sides = range(1, most + 1)
    tilings = [(c, r) for c, r in product(sides, sides) if 2 <= c * r <= most]

    def fault(tiling: Size) -> tuple[float, int]:
        columns, rows = tiling
        tiles = columns * rows
        is_filled = 2 * width * height > tiles * pixels**2
        return abs(width / height - columns / rows), -tiles if is_filled else tiles

    return min(tilings, key=fault)
