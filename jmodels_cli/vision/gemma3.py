"""Gemma 3: every picture is stretched to one square, whose patches are averaged in groups."""

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.chat.pictures import Run
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Projection, Value
from jmodels_cli.files.pictures import Size
from jmodels_cli.vision import grids
from jmodels_cli.vision.encoder import averaged
from jmodels_cli.vision.siglip import SigLip


class Gemma3(SigLip):
    ARCHITECTURES = ("gemma3",)
    RESAMPLING = "BILINEAR"
    MERGE = 4
    LAST_MATRIX = "mm.input_projection"  # It is stored transposed.

    @property
    def vector_widths(self) -> list[int]:
        return [self.weights.shape(f"{self.LAST_MATRIX}.weight")[-1]]

    def pieces(self, size: Size, most_tokens: int | None) -> list[str | Run]:
        side = self.tokens_along("image_size")
        grids.check_least(side**2, most_tokens)
        return ["\n\n<start_of_image>", self.whole(side, side), "<end_of_image>\n\n"]

    def joined(self, patches: Floats) -> Floats:
        return averaged(patches)

    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        stored = top.floats(f"{self.LAST_MATRIX}.weight", self.width, self.vector_widths[0])
        matrix = self.weights.derived(self.LAST_MATRIX, stored.T)
        return self.graph.matmul(top.norm(inputs[0], "mm.soft_emb_norm"), Projection(matrix))
