"""What every encoder of pictures has: a size for each picture, a tower, and a merger.

The tower gives a vector for each patch. The merger takes the patches of one token together, and
gives that token's input to the language model. Patches are ordered token by token, so that joining
them is only a change of shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.architectures.layers.layer import MAX_LAYERS, Layer, Trunk
from jmodels_cli.chat.pictures import Run, Tile
from jmodels_cli.engine.batch import Media, Reach
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.kv_cache import LayerCache
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Projection, Value
from jmodels_cli.engine.weights import Numerics
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.pictures import Size

PATCHES, POSITIONS = "patches", "positions"  # These are a tower's inputs.
MAX_PATCH = 256
MAX_MERGE = 16
MAX_TILE_PATCHES = 1 << 17
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

Places = NDArray[np.int32]  # A patch's row and column follow a zero, as a jm_row's positions do.


class Encoder(Trunk, ABC):
    """Making one reads only the file's keys. `build` then asks for its tensors."""

    block_prefix = "v.blk."
    ARCHITECTURES: ClassVar[tuple[str, ...]]  # Its vectors are for these language models.
    RESAMPLING: ClassVar[str]  # This is Pillow's name for it.
    MERGE: ClassVar[int]  # A token has this many patches along a side, unless the file says.
    LAST_MATRIX: ClassVar[str]
    TOKEN: ClassVar[str] = ""  # Of models that share an architecture, only its own have this one.
    HAS_AXES: ClassVar[bool] = False  # The model rotates a picture's rows by row and column.
    REACH: ClassVar[Reach] = "by_layer"  # In the model, a picture's rows see this of each other.
    USUAL_STATISTICS: ClassVar[tuple[tuple[float, ...], ...]] = (0.5,) * 3, (0.5,) * 3
    USUAL_EPSILON: ClassVar[float] = 1e-6

    def __init__(self, file: GGUFFile, policy: str) -> None:
        super().__init__(file, "clip.vision", Numerics(policy), None)
        self.file = file
        self.patch = self.keys.integer("patch_size", most=MAX_PATCH)
        merge = self.keys.integer("projector.scale_factor", self.MERGE, most=MAX_MERGE)
        self.merge = self.keys.integer("spatial_merge_size", merge, most=MAX_MERGE)
        self.tower = self.graph
        self.merger = Graph(self.numerics.int8_activations)
        self.windowed: list[LayerCache] = []

    @abstractmethod
    def pieces(self, size: Size, most_tokens: int | None) -> list[str | Run]:
        """Lays out a picture of some size. With no limit, it takes the model's own."""

    @abstractmethod
    def build_tower(self, top: Layer) -> list[Value]:
        """Returns the vectors that the merger needs of each patch."""

    @abstractmethod
    def build_merger(self, top: Layer, inputs: list[Value]) -> list[Value]:
        """Takes each of the tower's results, `joined`. Returns the parts of a row's vector."""

    def positions(self, tile: Tile, places: Places) -> Floats | None:
        """Returns each patch's learned position, if the tower adds one."""
        return None

    def joined(self, patches: Floats) -> Floats:
        """From [token][patch][channel] to one vector for each token."""
        return patches.reshape(len(patches), -1)

    def windows(self, tile: Tile) -> list[NDArray[np.intp]]:
        """Returns the tile's tokens in the order of the tower, by the windows that it has."""
        return [np.arange(tile.tokens)]

    # ---- Sizes ----

    @property
    def unit(self) -> int:
        """The pixels along a token's side."""
        return self.patch * self.merge

    @cached_property
    def block_count(self) -> int:
        return self.keys.integer("block_count", least=0, most=MAX_LAYERS)

    @cached_property
    def epsilon(self) -> float:
        return self.keys.number("attention.layer_norm_epsilon", self.USUAL_EPSILON)

    @property
    def vector_widths(self) -> list[int]:
        """The width of each part of a row's vector, which the model must expect."""
        rows = self.weights.rows_of(f"{self.LAST_MATRIX}.weight")
        return [rows]

    def whole(self, columns: int, rows: int) -> Run:
        """Returns the picture as one tile of so many tokens."""
        return self.run(((columns * self.unit, rows * self.unit),), 0, 0, columns, rows)

    def run(self, sizes: tuple[Size, ...], left: int, top: int, columns: int, rows: int) -> Run:
        if columns * rows * self.merge**2 > MAX_TILE_PATCHES:
            raise JModelsError(
                f"the picture would have {columns * rows * self.merge**2} patches, and the limit "
                f"is {MAX_TILE_PATCHES}; lower --image-tokens"
            )
        return Run(Tile(sizes, left, top, columns, rows), 0, columns * rows)

    def tokens_along(self, key: str, default: int | None = None) -> int:
        """Reads a length in pixels, which must be a whole number of tokens."""
        pixels = self.keys.integer(key, default, most=1 << 14)
        if pixels % self.unit:
            raise JModelsError(f"the projector's {key} is no multiple of {self.unit} pixels")
        return pixels // self.unit

    # ---- Building ----

    def build(self) -> None:
        self.layers = [Layer(self, index) for index in range(self.block_count)]
        results = self.build_tower(Layer(self, None))
        self.graph = self.merger
        inputs = []
        for index, result in enumerate(results):
            self.tower.output(str(index), result)
            sample = np.zeros((1, self.merge**2, result.width), np.float32)
            inputs.append(self.merger.input(str(index), self.joined(sample).shape[1]))
        for index, part in enumerate(self.build_merger(Layer(self, None), inputs)):
            self.merger.output(str(index), part)
        self.weights.skip("a.", "mm.a.")  # These are for sound.
        self.weights.check_all_used()

    def embed_patches(self, top: Layer, has_positions: bool) -> Value:
        """A still picture is both frames of a video's kernel, so the two add up."""
        columns = 3 * self.patch**2
        name = "v.patch_embd.weight"
        kernels = self.table(name, self.width * columns).reshape(self.width, 3, -1, self.patch**2)
        kernel = kernels[:, :, 0]
        if kernels.shape[2] == 2:
            kernel = kernel + kernels[:, :, 1]
        elif f"{name}.1" in top:
            kernel = kernel + self.table(f"{name}.1", kernel.size).reshape(kernel.shape)
        matrix = self.weights.derived(name, kernel.reshape(self.width, columns))
        linear = Projection(matrix, top.optional_vector("v.patch_embd.bias", self.width))
        positions = self.graph.input(POSITIONS, self.width) if has_positions else None
        patches = self.graph.input(PATCHES, columns)
        return self.graph.matmul(patches, linear, add_to=positions, label="patch_embd")[0]

    def table(self, name: str, unit: int) -> Floats:
        """Returns a tensor's floats in rows of `unit`, whatever sides the file gives it."""
        values = self.weights.floats(name, *self.weights.shape(name))
        if values.size % unit or (name.startswith("v.patch_embd") and values.size > 2 * unit):
            raise JModelsError(f"tensor {name} has the shape {values.shape}, against the metadata")
        return values.reshape(-1, unit)

    # ---- From pixels to a tower's inputs ----

    @cached_property
    def levels(self) -> Floats:
        """For each channel, what each of its 256 levels becomes."""
        mean, deviation = (
            self.keys.floats(key, 3, 0) if key in self.keys else np.array(usual, np.float32)
            for key, usual in zip(("image_mean", "image_std"), self.USUAL_STATISTICS, strict=True)
        )
        with np.errstate(all="ignore"):  # What is not finite is refused with the tower's result.
            levels = np.arange(256, dtype=np.float32) / np.float32(255)
            return np.asarray((levels - mean[:, None]) / deviation[:, None], np.float32)

    def inputs(
        self, pixels: NDArray[np.uint8], tile: Tile
    ) -> tuple[Mapping[str, Floats], Media, NDArray[np.intp]]:
        """Takes a tile as [y][x][channel]. Returns the tower's inputs, how its rows differ from
        text, and the token that each group of patches is."""
        merge = self.merge
        patch = self.patch
        windows = self.windows(tile)
        order = np.concatenate(windows)
        rows, columns = np.divmod(order, tile.columns)
        down, across = np.divmod(np.arange(merge**2), merge)
        places = np.zeros((tile.tokens * merge**2, 3), np.int32)
        places[:, 1] = (rows[:, None] * merge + down).ravel()
        places[:, 2] = (columns[:, None] * merge + across).ravel()

        grid = pixels.reshape(tile.rows * merge, patch, tile.columns * merge, patch, 3)
        picked = grid[places[:, 1], :, places[:, 2]].reshape(len(places), -1, 3)
        planes = [self.levels[channel].take(picked[:, :, channel]) for channel in range(3)]
        inputs = {PATCHES: np.hstack(planes)}
        if (positions := self.positions(tile, places)) is not None:
            inputs[POSITIONS] = positions
        ends = np.cumsum([len(window) * merge**2 for window in windows]).tolist()
        spans = tuple(map(range, [0, *ends], ends)) if self.windowed else ()
        return inputs, Media(positions=places, spans=spans, reach="only_span"), order


def averaged(patches: Floats) -> Floats:
    """Adds a token's patches one by one, since NumPy's own order of summing may change."""
    total = patches[:, 0].copy()
    for index in range(1, patches.shape[1]):
        total += patches[:, index]
    return total / np.float32(patches.shape[1])


def by_channel(patches: Floats) -> Floats:
    """Joins a token's patches as a convolution reads them."""
    return patches.swapaxes(1, 2).reshape(len(patches), -1)
