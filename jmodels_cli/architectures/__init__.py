"""One module for each family of architectures, named as in GGUF. Each has `build(network)`."""

from jmodels_cli.architectures import gemma3, gemma4, gpt2, lfm2, llama, phi3, qwen, qwen35, smollm3
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.architectures.unused_keys import check_unused
from jmodels_cli.engine.program import buffer_bytes
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.options import DEFAULT_BATCH_SIZE
from jmodels_cli.reporting import mebibytes

BUILDERS = {
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "gpt2": gpt2.build,
    "lfm2": lfm2.build,
    "llama": llama.build,
    "phi3": phi3.build,
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), qwen.build),
    **dict.fromkeys(("qwen35", "qwen35moe"), qwen35.build),
    "smollm3": smollm3.build,
}

# Encoders of images and sound, their projectors, and heads that draft tokens.
NOT_FOR_TEXT = "v.", "a.", "mm.", "mtp.", "model.vision_tower."
LEAST_WORKING_MEMORY = 128 << 20
LOGIT_ROWS = 32  # The longest draft has this many.


def build_network(file: GGUFFile, policy: str, ctx_size: int | None = None) -> Network:
    """Checks the file and lays the model out, without reading its matrices."""
    name = file.metadata.text("general.architecture")
    if name not in BUILDERS:
        raise JModelsError(f"unknown architecture {name!r}; jmodels runs {', '.join(BUILDERS)}")
    if "prism.hadamard.version" in file.metadata:
        raise JModelsError(
            "the model's weights are rotated (prism.hadamard), which jmodels cannot undo"
        )
    network = Network(file, name, policy, ctx_size)
    BUILDERS[name](network)
    network.weights.skip(*NOT_FOR_TEXT)
    network.weights.check_all_used()
    check_unused(network.keys)
    network.graph.finish()
    _check_proportions(network, file.size)
    return network


def _check_proportions(network: Network, file_size: int) -> None:
    """A few kilobytes of weights can call for gigabytes of state, if their shapes are freakish.
    Trained models stay far below their own size."""
    graph, allowed = network.graph, max(file_size, LEAST_WORKING_MEMORY)
    needed = buffer_bytes(graph, DEFAULT_BATCH_SIZE) + graph.cache.size(1)
    needed += network.weights.padding + LOGIT_ROWS * 4 * network.vocabulary_size
    if needed > allowed:
        raise JModelsError(
            f"the model's shapes call for {mebibytes(needed)} of working memory, and the limit for "
            f"a file of its size is {mebibytes(allowed)}; it is not a trained model"
        )
