"""A model and its layers: their sizes, their tensors, and the steps that every architecture has."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.native import Floats, pad
from jmodels_cli.engine.ops import Activation, Projection, Value
from jmodels_cli.engine.weights import Numerics, Rows, Weights
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.adapters import Adapter
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.options import checked
from jmodels_cli.reporting import log
from jmodels_cli.tokenizer import Tokenizer

MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 30
HIDDEN = "hidden states"  # This output is what the head multiplies, and what a draft head takes.
JOINED = "joined"  # This is a draft head's input.
POOLED = "embeddings"  # This output has a text's vector, or a reranker's logits for it.
TOKEN_TYPES = "token types"  # This input has a row of BERT's table for each token.

# These are the values of GGUF's `pooling_type`. A classifier reads the row that its model pools.
POOLINGS = {1: "mean", 2: "first", 3: "last", 4: "rank"}
# Each task has what a model for it does, how to use one, and an example of one.
TASKS = {
    "generate": (
        "generates text",
        "run, chat or /v1/chat/completions",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
    "embed": (
        "makes embeddings",
        "embed or /v1/embeddings",
        "sentence-transformers/all-MiniLM-L6-v2",
    ),
    "rerank": ("scores documents", "rerank or /v1/rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}

HiddenRows = Literal["wanted", "every"]
# From tokens, and the hidden states that they were picked from, to a draft head's input.
Join = Callable[[list[int], Floats], Floats]


class Network:
    """A model's graph as it is built. With a `target`, it is the draft head of that model."""

    def __init__(
        self,
        file: GGUFFile,
        architecture: str,
        numerics: Numerics,
        ctx_size: int | None,
        target: "Network | None" = None,
        adapter: Adapter | None = None,
    ) -> None:
        self.architecture = architecture
        self.keys = keys = file.metadata.section(architecture)
        self.adapter = adapter
        self.numerics = replace(numerics, adapter=adapter.digest if adapter else None)
        self.weights = Weights(file.tensors | (adapter.tensors if adapter else {}), self.numerics)
        self.graph = Graph(numerics.int8_activations, numerics.int8_cache)
        self.top = Layer(self, None)
        self.shows_hidden: HiddenRows | None = None
        self.residual_scale = 1.0  # It multiplies whatever a block adds to its input.

        self.tasks: list[str] = []
        pooling = 0 if target else keys.integer("pooling_type", 0, least=-1, most=1 << 32)
        self.pooling = POOLINGS.get(pooling)
        self.normalizes = keys.flag("normalize_embeddings", True)
        self.token_types: Floats | None = None

        self.vocabulary_size: int = (target or self).weights.shape("token_embd.weight")[0]
        self.context_length = keys.integer("context_length", most=MAX_CONTEXT)
        self.ctx_size = self._fitting_context(ctx_size)
        self.width = keys.integer("embedding_length")
        # Blocks that draft tokens for speculation come last. Answers do not depend on them.
        self.block_count = count = keys.integer("block_count", most=MAX_LAYERS)
        drafts = keys.integer("nextn_predict_layers", 0, least=0, most=count - (not target))
        indices = range(count - drafts, count) if target else range(count - drafts)
        self.layers = [Layer(self, index) for index in indices]
        self.weights.skip(*(f"blk.{n}." for n in range(count - drafts, count)))

    @cached_property
    def epsilon(self) -> float:
        return self.keys.number("attention.layer_norm_rms_epsilon")

    def head_size(self, kind: str = "key") -> int:
        implied = self.width // self.layers[0].size("attention.head_count")
        return self.keys.integer(f"attention.{kind}_length", implied)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        if tokenizer.is_lossy and "generate" in self.tasks:
            raise JModelsError("unknown tokenizer for generating: the file has an encoder's")
        if (size := len(tokenizer.vocabulary)) > self.vocabulary_size:
            raise JModelsError(
                f"the model file has {size} tokens, but embeddings for only {self.vocabulary_size}"
            )

    def embed(self, scale: float = 1) -> Value:
        """A table that is also the output head is looked up packed. Any other stays in the file."""
        table = "token_embd.weight", self.vocabulary_size, self.width
        if "output.weight" in self.weights:
            [x] = self.graph.look_up(self.weights.mapped(*table), scale)
        else:
            x = self.graph.embed(self.weights.matrix(*table), scale)
        if factors := self.top.factors("token_embd", (self.vocabulary_size, 0), (self.width, 0)):
            first, second, strength = factors
            [low] = self.graph.look_up(self.weights.mapped(*first), scale)
            update = Projection(self.weights.matrix(*second), scales=strength)
            self.graph.matmul(low, update, add_to=x, label="lora")
        return x

    def head(self) -> Projection:
        tied = None if "output.weight" in self.weights else "token_embd"
        return self.top.linear("output", self.vocabulary_size, self.width, tied_to=tied)

    def logits(
        self, x: Value, softcap: float = 0, head: Projection | None = None, scale: float = 1
    ) -> None:
        """A decoder whose file names a pooling gives a vector for a text too."""
        if self.pooling:
            self.pool(x, "last")
        if "rerank" in self.tasks:  # Converters leave its head out.
            self.weights.skip("output.")
            return
        self.tasks.append("generate")
        if self.shows_hidden == "every":
            self.graph.output(HIDDEN, x, every_row=True)
        elif self.shows_hidden:
            self.graph.output(HIDDEN, self.graph.multiply(x))
        self.graph.logits(x, head or self.head(), softcap, scale)

    def pool(self, x: Value, classified: str = "first") -> None:
        """Ends the graph in a vector for each text, or in a classifier on its `classified` row."""
        graph, top = self.graph, self.top
        is_reranker = self.pooling == "rank" or "cls.output.weight" in top
        self.tasks.append("rerank" if is_reranker else "embed")
        self.pooling = classified if is_reranker else self.pooling or "mean"
        x = graph.average(x) if self.pooling == "mean" else x
        for name in ("cls", "cls.output") if is_reranker else ("dense_2", "dense_3"):
            if f"{name}.weight" in top or name == "cls.output":
                *_, rows, _ = 1, *self.weights.shape(f"{name}.weight")
                activation: Activation = "tanh" if name == "cls" else "identity"
                [x] = graph.matmul(x, top.linear(name, rows, x.width), activation=activation)
        # A decoder has a logit for yes and one for no.
        if is_reranker and x.width > 1 + (classified == "last"):
            raise JModelsError(f"the model sorts texts into {x.width} classes; it is no reranker")
        graph.output(POOLED, graph.multiply(x))

    def _fitting_context(self, requested: int | None) -> int:
        if requested is None:
            return self.context_length
        if checked("ctx_size", requested) > self.context_length:
            log.warning("the context is %d tokens, the model's own limit", self.context_length)
        return min(requested, self.context_length)


class Layer:
    """With no index, it names the tensors that are outside all layers."""

    def __init__(self, network: Network, index: int | None) -> None:
        # A cycle would keep a closed model's weights until the garbage collector next runs.
        self.network: Network = weakref.proxy(network)
        self.graph, self.weights = network.graph, network.weights
        self.index, self.prefix = index or 0, "" if index is None else f"blk.{index}."

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        """Reads a key that has one value for all layers, or an array with one for each."""
        keys = self.network.keys
        return keys.integer_at(key, self.index, self.network.block_count, default, least)

    def floats(self, name: str, *shape: int) -> Floats:
        return self.weights.floats(self.prefix + name, *shape)

    def vector(self, name: str, size: int) -> Floats:
        return pad(self.floats(name, size))

    def optional_vector(self, name: str, size: int) -> Floats | None:
        return self.vector(name, size) if name in self else None

    def linear(
        self,
        name: str,
        rows: int,
        columns: int,
        part: Rows | None = None,
        stack: tuple[int, ...] = (),
        tied_to: str | None = None,
    ) -> Projection:
        """Returns a matrix with whatever it has of a bias, a scale and a LoRA update. `part` picks
        the rows of one projection, where a tensor holds several. `stack` counts any experts."""
        weights, stem = self.weights, self.prefix + (tied_to or name)
        linear = Projection(weights.matrix(f"{stem}.weight", *stack, rows, columns, part=part))
        if f"{name}.bias" in self:
            bias = self.floats(f"{name}.bias", *stack, rows).reshape(-1, rows)
            bias = bias if part is None else bias[:, np.array(part)]
            linear = replace(linear, bias=np.concatenate(list(map(pad, bias))))
        # NVFP4 has a scale for a whole matrix. The one for its input is for 4-bit activations.
        if f"{stem}.input_scale" in weights:
            weights.skip(f"{stem}.input_scale")
        if f"{stem}.scale" in weights and name != "ffn_gate_inp":  # Gemma 4's is a norm's weight.
            linear = replace(linear, scales=weights.floats(f"{stem}.scale", *stack or [1]))
        if factors := self.factors(name, (*stack, 0, columns), (*stack, rows, 0)):
            first, second, strength = factors
            update = Projection(weights.matrix(*second, part=part), scales=strength)
            linear = replace(linear, low_rank=(Projection(weights.matrix(*first)), update))
        return linear

    def factors(
        self, name: str, first: tuple[int, ...], second: tuple[int, ...]
    ) -> tuple[Any, Any, Floats] | None:
        """Returns the name and shape of each factor of a matrix's LoRA update, if it has one, and
        then its scale for each expert. In the shapes that are given, 0 stands for the rank."""
        adapter, stem = self.network.adapter, f"{self.prefix}{name}.weight"
        if not adapter or stem not in adapter.scales:
            return None
        rank, found = adapter.tensors[f"{stem}.lora_b"].shape[-1], []
        for factor, sides in (f"{stem}.lora_a", first), (f"{stem}.lora_b", second):
            shape = tuple(side or rank for side in sides)
            if adapter.tensors[factor].shape != shape:
                raise JModelsError(
                    f"the adapter is for another model: its {factor} has the shape "
                    f"{adapter.tensors[factor].shape}, and this model needs {shape}"
                )
            found.append((factor, *shape))
        return found[0], found[1], np.full(second[:-2] or 1, adapter.scales[stem], np.float32)

    def fused_linears(self, name: str, rows: list[int], columns: int) -> list[Projection]:
        """Splits projections that lie one after another in a tensor."""
        parts = [range(*ends) for ends in pairwise([0, *accumulate(rows)])]
        return [self.linear(name, sum(rows), columns, part) for part in parts]

    def project(self, x: Value, name: str, add_to: Value | None = None) -> Value:
        """Projects back to the model's width."""
        linear = self.linear(name, self.network.width, x.width)
        scale = self.network.residual_scale if add_to else 1
        return self.graph.matmul(x, linear, add_to=add_to, scale=scale, label=name)[0]

    def norm(self, x: Value, name: str, add_to: Value | None = None, sum_scale: float = 1) -> Value:
        weight = self.vector(f"{name}.weight", x.width)
        return self.graph.norm(x, weight, self.network.epsilon, add_to, sum_scale)

    def layer_norm(self, x: Value, name: str) -> Value:
        weight, bias = (self.vector(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        epsilon = self.network.keys.number("attention.layer_norm_epsilon")
        return self.graph.layer_norm(x, weight, bias, epsilon)


def require_task(tasks: list[str], task: str | None) -> None:
    """Refuses to use a model for what it was not made for, and says what to use."""
    if task and task not in tasks:
        does, how, _ = TASKS[tasks[0]]
        raise JModelsError(
            f"this model {does}, through {how}; to {task}, use one such as {TASKS[task][2]}"
        )


def with_bias(linear: Projection, bias: Floats) -> Projection:
    """Adds a bias that the file keeps under another name."""
    return replace(linear, bias=bias if linear.bias is None else linear.bias + bias)
