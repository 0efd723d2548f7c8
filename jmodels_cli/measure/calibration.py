"""Runs a model on a text, and adds up the second moments of every matrix's inputs."""

import math
from contextlib import closing

import numpy as np

from jmodels_cli.architectures.layers.network import TOKEN_TYPES, Network
from jmodels_cli.engine import ops
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import CHUNK, Floats, allocate, padded, round_up
from jmodels_cli.engine.program import Program
from jmodels_cli.engine.weights import Matrix
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import ModelWeights
from jmodels_cli.reporting import progress
from jmodels_cli.store.cache_folder import packed_files, remove_packed_file
from jmodels_cli.store.convert.importance import Moments
from jmodels_cli.tokenizer import Tokenizer

WINDOW = 512  # It is llama-imatrix's. Each window starts from an empty context.
LEAST_TOKENS = 32


def measure_moments(text: str, file: GGUFFile) -> dict[str, Moments]:
    """`file` is a temporary one, so any packed weights of it are deleted too."""
    tokenizer = Tokenizer(file.metadata)
    tokens = tokenizer.encode(text, special=True, bos=False)
    if len(tokens) < LEAST_TOKENS:
        raise JModelsError(
            f"the text has {len(tokens)} tokens; calibrating needs {LEAST_TOKENS}, "
            "and works best with 10,000 or more"
        )
    options = LoadOptions()
    try:
        with closing(options.new_device()) as device:
            weights = ModelWeights.load(file, options, device, task=None)
            sums = _add_probes(weights.network)
            program = Program(device, weights.network.graph, weights.store, WINDOW)
            _read(program, weights.network, tokenizer, tokens)
    finally:
        for packed in packed_files(file.path):
            remove_packed_file(packed)
    return sums


def _add_probes(network: Network) -> dict[str, Moments]:
    """Puts an operation before each product. Matrices that share an input share their sums."""
    graph = network.graph
    moments = dict[str, Moments]()
    probed: list[ops.Op] = []
    for op in graph.ops:
        if isinstance(op, ops.Scatter):  # It copies only the forms that its input has.
            op.x.forms.add("floats")
        if isinstance(op, ops.Matmul | ops.Gated) and (names := _tensor_names(network, op)):
            stack = next(op.find(Matrix)).stack if op.routes else None
            known = [moments[name] for name in names if name in moments]
            sums = known[0] if known else _zeros(op.x.width, stack)
            moments |= dict.fromkeys(names, sums)
            op.x.forms.add("floats")
            into = sums.squares if sums.products is None else sums.products
            probed.append(ops.Moments(op.x, into, op.routes))
        probed.append(op)
    graph.ops = probed
    return moments


def _tensor_names(network: Network, op: ops.Op) -> list[str]:
    """It leaves out a table of embeddings, and the tensor that is multiplied transposed."""
    found = ((matrix, network.weights.placements[matrix].tensor) for matrix in op.find(Matrix))
    return [
        tensor.name
        for matrix, tensor in found
        if tensor.name != "token_embd.weight" and ".attn_kv_b." not in tensor.name
    ]


def _zeros(columns: int, stack: int | None) -> Moments:
    def floats(*shape: int) -> Floats:
        return allocate(4 * math.prod(shape)).view(np.float32).reshape(shape)

    if stack:
        return Moments(columns, floats(stack, padded(columns)))
    products = floats(round_up(columns, CHUNK) // CHUNK, CHUNK, CHUNK)
    return Moments(columns, products.diagonal(axis1=1, axis2=2)[None], products)


def _read(program: Program, network: Network, tokenizer: Tokenizer, tokens: list[int]) -> None:
    closer = [] if "generate" in network.tasks else tokenizer.closer
    step = max(1, min(WINDOW, network.ctx_size) - len(tokenizer.opener + closer))
    with progress("calibrating", len(tokens), "token") as advance:
        for start in range(0, len(tokens), step):
            part = tokens[start : start + step]
            window = (tokenizer.opener + part + closer)[: network.ctx_size]
            sequence = Sequence(network.graph.cache)
            sequence.reserve(len(window))
            inputs = {}
            if network.token_types is not None:
                inputs[TOKEN_TYPES] = network.token_types[:1]
            rows = list(range(len(window)))
            segment = Segment("prompt", sequence, window, rows, needs_logits=not network.graph.head)
            program.run([segment], inputs=inputs)
            advance(len(part))
