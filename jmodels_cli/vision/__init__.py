"""Encoders of pictures, one module for each family, by the names that projector files give them."""

from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.vision import gemma3, gemma4, glm4v, idefics3, lfm2, pixtral, qwen
from jmodels_cli.vision.encoder import Encoder

ENCODERS: dict[str, type[Encoder]] = {
    "gemma3": gemma3.Gemma3,
    "gemma4uv": gemma4.Gemma4Unified,
    "gemma4v": gemma4.Gemma4,
    "glm4v": glm4v.Glm4V,
    "idefics3": idefics3.Idefics3,
    "lfm2": lfm2.Lfm2,
    "pixtral": pixtral.Pixtral,
    "qwen2.5vl_merger": qwen.Qwen25,
    "qwen3vl_merger": qwen.Qwen3,
}
# `convert` writes it, since SmolVLM's and granite-docling's projectors have the same shapes.
VOCABULARY_KEY = "clip.vision.text_vocab_size"


def could_see(model: GGUFFile) -> bool:
    """Says whether any kind of projector is made for such a model."""
    return any(_is_for(kind, model) for kind in ENCODERS.values())


def encoder_for(projector: GGUFFile, model: GGUFFile, network: Network) -> Encoder:
    """Checks that a projector is the model's, by its keys and shapes. It reads no weights."""
    keys = projector.metadata
    if keys.text("general.architecture") != "clip":
        raise JModelsError(f"{projector.path} is not a projector; their names have mmproj in them")
    name = keys.text("clip.vision.projector_type", "") or keys.text("clip.projector_type", "mlp")
    if name not in ENCODERS:
        raise JModelsError(f"unknown projector {name!r}; jmodels runs {', '.join(ENCODERS)}")
    encoder = ENCODERS[name](projector, network.numerics.policy)
    if fault := _mismatch(encoder, name, model, network):
        raise JModelsError(f"the projector {projector.path.name} is for another model: {fault}")
    return encoder


def _mismatch(encoder: Encoder, name: str, model: GGUFFile, network: Network) -> str | None:
    widths = encoder.vector_widths
    if network.architecture not in encoder.ARCHITECTURES:
        return f"it is of the kind {name}, and this model is a {network.architecture}"
    if widths[0] != network.width:
        return f"it gives vectors of width {widths[0]}, and this model's is {network.width}"
    if sum(widths) != network.graph.vector_width:
        expected = network.graph.vector_width // network.width
        return f"it feeds {len(widths)} layers, and this model expects {expected}"
    if not _is_for(type(encoder), model):
        return f"this one has no token {encoder.TOKEN}"
    size = encoder.file.metadata.integer(VOCABULARY_KEY, network.vocabulary_size)
    if size != network.vocabulary_size:
        return f"that one has {size} tokens, and this one {network.vocabulary_size}"
    if encoder.HAS_AXES and "rope.dimension_sections" not in network.keys:
        return "this one has no rope.dimension_sections"
    return None


def _is_for(kind: type[Encoder], model: GGUFFile) -> bool:
    """Most models of Llama's architecture are blind, and only their tokens tell."""
    architecture = model.metadata.text("general.architecture")
    if architecture not in kind.ARCHITECTURES:
        return False
    if architecture not in ("llama", "granite"):
        return True
    return kind.TOKEN.encode() in model.metadata.strings("tokenizer.ggml.tokens")
