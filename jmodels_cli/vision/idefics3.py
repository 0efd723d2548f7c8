"""SmolVLM and granite-docling: square tiles, and then an overview of the whole."""

from itertools import product

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.chat.pictures import Run
from jmodels_cli.engine.ops import Value
from jmodels_cli.files.pictures import Size
from jmodels_cli.vision import grids
from jmodels_cli.vision.blocks import project
from jmodels_cli.vision.siglip import SigLip

AROUND = "<fake_token_around_image>"
MOST_EDGE = 4096


class Idefics3(SigLip):
    ARCHITECTURES = "llama", "granite"
    RESAMPLING = "LANCZOS"
    MERGE = 4
    LAST_MATRIX = "mm.model.fc"
    TOKEN = AROUND

    def pieces(self, size: Size, most_tokens: int | None) -> list[str | Run]:
        side = self.tokens_along("image_size")
        grids.check_least(side**2, most_tokens)
        pixels = side * self.unit
        edge = min(self.keys.integer("preproc_image_size", 4 * pixels), MOST_EDGE)
        while True:
            scaled = _scaled(size, edge)
            columns, rows = _tile_counts(scaled, pixels)
            tiles = columns * rows
            if tiles > 1:
                tiles += 1  # The overview.
            if most_tokens is None or tiles * side**2 <= most_tokens:
                break
            edge = (edge - 1) // pixels * pixels

        sizes = scaled, (columns * pixels, rows * pixels)
        pieces: list[str | Run] = []
        places = list(product(range(rows), range(columns))) if tiles > 1 else []
        for row, column in places:
            pieces.append(f"{AROUND}<row_{row + 1}_col_{column + 1}>")
            pieces.append(self.run(sizes, column * side, row * side, side, side))
            if column == columns - 1:
                pieces.append("\n\n" if row == rows - 1 else "\n")
        overview = self.run((*sizes, (pixels, pixels)), 0, 0, side, side)
        return [*pieces, f"{AROUND}<global-img>", overview, AROUND]

    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        return [project(top, inputs[0], "mm.model.fc")]


def _scaled(size: Size, edge: int) -> Size:
    """The longer side becomes `edge`, and the shorter one an even number."""
    ratio = size[0] / size[1]
    short = int(edge / ratio if ratio >= 1 else edge * ratio)
    short = max(1, short + short % 2)
    return (edge, short) if ratio >= 1 else (short, edge)


def _tile_counts(size: Size, pixels: int) -> Size:
    ratio = size[0] / size[1]
    along = -(-max(size) // pixels)
    short = int(along * pixels / ratio if ratio >= 1 else along * pixels * ratio)
    across = max(1, -(-short // pixels))
    return (along, across) if ratio >= 1 else (across, along)
