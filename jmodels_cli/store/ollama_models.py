"""The models that Ollama has downloaded. They are read in place, and never written.

`manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, each of which is a file in `blobs/`.
Recent versions write to `manifests-v2/`, where a name may have a manifest for each of its runners.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jmodels_cli.errors import JModelsError
from jmodels_cli.files import stand_ins
from jmodels_cli.files.overrides import Overrides
from jmodels_cli.files.parts import load_json, read_json
from jmodels_cli.system.text import read_file

if TYPE_CHECKING:
    from jmodels_cli.files.gguf_file import GGUFFile
    from jmodels_cli.files.metadata import Metadata

SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # Its installer for Linux uses this.
DEFAULT_HOSTS = "registry.ollama.ai", "ollama.com"
LAYER_TYPE = "application/vnd.ollama.image."
# A Modelfile's parameters become these keys, under `general.sampling`.
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "presence_penalty": "penalty_present",
    "frequency_penalty": "penalty_freq",
}
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_BASE_TAG = re.compile(r"\b(base|text)\b")
_MALFORMED = JModelsError, OSError, AttributeError, KeyError, TypeError


@dataclass(frozen=True)
class OllamaModel:
    name: str  # It is as `ollama list` prints it.
    manifest: Path
    layers: dict[str, Path]  # They are by their kinds, such as `model`, with the `config` too.

    @property
    def weights(self) -> Path:
        return self.layers["model"]

    def open(self, overrides: Overrides) -> "GGUFFile":
        """Opens the weights, with all that the model's Modelfile adds to them."""
        from jmodels_cli.files.gguf_file import GGUFFile, Setup  # `list` starts without NumPy.

        file = GGUFFile(self.weights)
        keys = self._sampling_keys()
        if system := self._text("system"):
            keys["general.system_message"] = system
        if "tokenizer.chat_template" not in file.metadata and (
            template := self._stand_in(file.metadata)
        ):
            keys["tokenizer.chat_template"] = template
        setup = Setup(keys, self.layers.get("projector"), self.layers.get("adapter"))
        return file.with_setup(setup).with_overrides(overrides)

    def _text(self, kind: str) -> str:
        return read_file(self.layers[kind]) if kind in self.layers else ""

    def _json(self, kind: str) -> dict[str, Any]:
        return read_json(self.layers[kind]) if kind in self.layers else {}

    def _sampling_keys(self) -> dict[str, Any]:
        given = self._json("params")
        keys = {key: given[name] for name, key in SAMPLING_KEYS.items() if name in given}
        if isinstance(stops := given.get("stop"), list):
            keys["stop"] = [str(stop).encode(errors="replace") for stop in stops if stop]
        return {f"general.sampling.{key}": value for key, value in keys.items()}

    def _stand_in(self, metadata: "Metadata") -> str | None:
        """A base model has a chat's tokens too, so only its template or its tag tells it apart."""
        renderer = str(self._json("config").get("renderer", ""))
        signs = self._text("template")
        is_base = _BASE_TAG.search(self.name.rpartition(":")[2])
        if renderer or not (signs or is_base):
            tokens = metadata.strings("tokenizer.ggml.tokens")
            marks = (token for token in tokens if token.startswith((b"<", b"[")))
            signs = b" ".join(marks).decode(errors="replace")
        return stand_ins.for_signs(signs, metadata.text("general.architecture"), renderer)


def ollama_models() -> list[OllamaModel]:
    """Leaves out those that are damaged, in the cloud, or in another format than GGUF."""
    found: dict[str, OllamaModel] = {}
    for name, manifest in _manifests():
        if name not in found and (model := _read(name, manifest)):
            found[name] = model
    return list(found.values())


def find_ollama_model(name: str) -> OllamaModel | None:
    wanted = name.lower().removeprefix("https://")
    for host in DEFAULT_HOSTS:
        wanted = wanted.removeprefix(f"{host}/")
    wanted = wanted.removeprefix("library/")
    for own, manifest in _manifests():
        if own.lower() in (wanted, f"{wanted}:latest") and (model := _read(own, manifest)):
            return model
    return None


def _folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen)]
    return [Path(os.path.expanduser("~/.ollama/models")), SERVICE_FOLDER]  # noqa: PTH111


def _manifests() -> Iterator[tuple[str, Path]]:
    for folder in _folders():
        for tree in "manifests-v2", "manifests":
            with suppress(OSError):
                for path in sorted((folder / tree).glob("*/*/*/*")):
                    if not path.name.startswith("."):
                        yield _name_of(path), path


def _name_of(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    if host.lower() not in DEFAULT_HOSTS:
        return f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == "library" else f"{namespace}/{model}:{tag}"


def _read(name: str, path: Path) -> OllamaModel | None:
    blobs = path.parents[4] / "blobs"
    with suppress(*_MALFORMED):
        manifest = load_json(path)
        for choice in manifest.get("manifests") or [manifest]:
            with suppress(*_MALFORMED):
                layers = _layers(choice, blobs)
                if layers["model"].is_file():
                    return OllamaModel(name, path, layers)
    return None


def _layers(manifest: dict[str, Any], blobs: Path) -> dict[str, Path]:
    if "layers" not in manifest:
        manifest = load_json(_blob(manifest, blobs))
    layers = {
        layer["mediaType"].removeprefix(LAYER_TYPE): _blob(layer, blobs)
        for layer in manifest["layers"]
    }
    with suppress(*_MALFORMED):  # It is needed only for its renderer's name.
        if (config := _blob(manifest["config"], blobs)).is_file():
            layers["config"] = config
    return layers


def _blob(layer: dict[str, Any], blobs: Path) -> Path:
    if not (digest := _DIGEST.fullmatch(layer["digest"])):
        raise JModelsError("a layer's digest is no SHA-256")
    return blobs / f"sha256-{digest[1]}"
