"""A model's projector, which is found and loaded only once a picture needs it."""

import hashlib
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from jmodels_cli.architectures import check_proportions
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.chat.pictures import Layout, Tile
from jmodels_cli.engine.device import Device
from jmodels_cli.engine.memory import Footprint
from jmodels_cli.engine.native import DefaultFloatMode, Floats
from jmodels_cli.engine.weights import NUMERICS_VERSION, Store
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.pictures import Picture
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.options import checked
from jmodels_cli.store.loading import filling
from jmodels_cli.store.resolving import ModelName
from jmodels_cli.system import forks

if TYPE_CHECKING:
    from jmodels_cli.vision.encoder import Encoder

MOST_VECTOR_BYTES = 256 << 20
# An agent's history may hold many pictures, and the hub is not asked again for each.
RETRY_SECONDS = 10


class Projector:
    """Says whether a model sees, and what a picture becomes. It reads no weights."""

    def __init__(
        self, name: ModelName, file: GGUFFile, network: Network, options: LoadOptions
    ) -> None:
        self._name = name
        self._model: tuple[GGUFFile, Network] | None = file, network
        self._may_download = options.may_download
        self._most_tokens: int | None = checked("image_tokens", options.image_tokens)
        self._encoder: Encoder | None = None
        self._absence: tuple[float, str] | None = None  # It was looked for then, in vain.
        self.after_fork()
        forks.register(self)
        if options.mmproj is not None:  # A mistake in it should not wait for the first picture.
            self._encoder = self._checked(GGUFFile(Path(options.mmproj).expanduser()))

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def close(self) -> None:
        self._model = self._encoder = None

    def blindness(self) -> str | None:
        """Says why the model cannot see, if it cannot. This may fetch the projector."""
        try:
            self.encoder()
        except JModelsError as error:
            return str(error)
        return None

    def encoder(self) -> "Encoder":
        with self._lock:
            if not self._encoder:
                self._encoder = self._found()
            return self._encoder

    def lay_out(self, picture: Picture) -> Layout:
        encoder = self.encoder()
        with DefaultFloatMode():
            pieces = encoder.pieces(picture.size, self._most_tokens)
        about = NUMERICS_VERSION, encoder.file.identity, pieces
        return Layout(
            picture, hashlib.sha256(picture.digest + ascii(about).encode()).digest(), pieces
        )

    def _found(self) -> "Encoder":
        from jmodels_cli.store.projectors import find_projector
        from jmodels_cli.vision import could_see

        file, _ = self._open_model()
        if not could_see(file):
            raise JModelsError("this model cannot see pictures")
        if self._absence and time.monotonic() < self._absence[0] + RETRY_SECONDS:
            raise JModelsError(self._absence[1])
        try:
            with DefaultFloatMode():
                found = find_projector(self._name, file, self._checked, self._may_download)
                return self._checked(found)
        except JModelsError as error:
            self._absence = time.monotonic(), str(error)
            raise

    def _checked(self, projector: GGUFFile) -> "Encoder":
        from jmodels_cli.vision import encoder_for

        return encoder_for(projector.projector() or projector, *self._open_model())

    def _open_model(self) -> tuple[GGUFFile, Network]:
        if (model := self._model) is None:
            raise JModelsError("the model is closed")
        return model


class VectorCache:
    """The tiles that were encoded last. They serve a prompt whose start has changed, which the
    prompt cache cannot."""

    def __init__(self) -> None:
        self._entries: dict[tuple[bytes, Tile], Floats] = {}  # The oldest use comes first.

    def find(self, layout: Layout, tile: Tile) -> Floats | None:
        vectors = self._entries.pop((layout.key, tile), None)
        if vectors is not None:
            self._entries[layout.key, tile] = vectors
        return vectors

    def keep(self, layout: Layout, tile: Tile, vectors: Floats) -> None:
        self._entries[layout.key, tile] = vectors
        while self.footprint().size > MOST_VECTOR_BYTES:
            self.evict()

    def footprint(self) -> Footprint:
        return Footprint(frozenset(), sum(v.nbytes for v in self._entries.copy().values()))

    def evict(self) -> bool:
        oldest = next(iter(self._entries.copy()), None)
        if oldest:
            self._entries.pop(oldest, None)
        return oldest is not None


class Sight:
    """The projector's weights on a device, which all of a model's requests share."""

    def __init__(self, projector: Projector, device: Device) -> None:
        self.projector = projector
        self.device = device
        self.cache = VectorCache()
        device.memory.add_cache(self.cache)
        self._loaded: tuple[Encoder, Store] | None = None
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def close(self) -> None:
        self.projector.close()
        self._loaded = None
        self.cache = VectorCache()

    def load(self) -> tuple["Encoder", Store]:
        with self._lock:
            known = self.projector.encoder()
            if not self._loaded:
                # A load that fails halfway must leave nothing half built.
                encoder = type(known)(known.file, known.numerics.policy)
                encoder.build()
                for graph in encoder.tower, encoder.merger:
                    check_proportions(graph, encoder.weights.padding, encoder.file.size)
                with filling(encoder.weights, self.device) as store:
                    pass
                self._loaded = encoder, store
            return self._loaded
