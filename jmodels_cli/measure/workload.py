"""A model loaded without its tokenizer, and token ids to feed it."""

from jmodels_cli.architectures import build_network
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile


def load_network(
    file: GGUFFile, policy: str, threads: int, length: int, ctx_size: int | None
) -> Network:
    """`length` is the most tokens that a sequence will hold."""
    network = build_network(file, policy, ctx_size)
    if length > network.ctx_size:
        raise JModelsError(
            f"the test needs {length} tokens, which does not fit a context of {network.ctx_size}"
        )
    with network.weights.packing(threads):
        return network


def fixed_tokens(count: int, vocabulary_size: int) -> list[int]:
    """Scattered over the vocabulary, and the same on every machine."""
    return [(index + 1) * 2654435761 % (1 << 32) * vocabulary_size >> 32 for index in range(count)]
