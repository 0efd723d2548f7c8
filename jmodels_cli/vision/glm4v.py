"""GLM-OCR: sized and rotated as Qwen's, with normalized heads and a gated merger."""

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Projection, Value
from jmodels_cli.vision.blocks import Block, axial_rotation, hidden, layer_norm, project
from jmodels_cli.vision.encoder import CLIP_MEAN, CLIP_STD, by_channel
from jmodels_cli.vision.qwen import BASE, OwnSize


class Glm4V(OwnSize):
    ARCHITECTURES = ("glm4",)
    LAST_MATRIX = "mm.down"
    LEAST_TOKENS = 8
    MARKERS = "<|begin_of_image|>", "<|end_of_image|>"
    USUAL_STATISTICS = CLIP_MEAN, CLIP_STD
    USUAL_EPSILON = 1e-5

    def build_tower(self, top: Layer) -> list[Value]:
        block = Block("silu", is_rms=True, rotation=axial_rotation(top, BASE))
        x = self.embed_patches(top, has_positions=False)
        for layer in self.layers:
            block(layer, x)
        return [top.norm(x, "v.post_ln")]

    def joined(self, patches: Floats) -> Floats:
        return by_channel(patches)

    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        [x] = inputs
        name = "mm.patch_merger"
        kernel = self.weights.derived(name, self.table(f"{name}.weight", x.width))
        [x] = self.graph.matmul(x, Projection(kernel, top.vector(f"{name}.bias", kernel.rows)))
        x = layer_norm(top, project(top, x, "mm.model.fc"), "mm.post_norm")
        x = hidden(top, self.graph.multiply(x, "exact_gelu"), "mm.up", "mm.gate", "silu")
        return [project(top, x, "mm.down")]
