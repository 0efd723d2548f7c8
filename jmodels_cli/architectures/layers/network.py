"""A model as it is built: its sizes, and the first and last steps that every architecture has."""

from collections.abc import Callable
from typing import Literal

from jmodels_cli.architectures.layers.layer import Layer, Trunk
from jmodels_cli.engine.native import Floats
from jmodels_cli.engine.ops import Activation, Projection, Value
from jmodels_cli.engine.weights import Numerics
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.adapters import Adapter
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.options import checked
from jmodels_cli.reporting import log
from jmodels_cli.tokenizer import Tokenizer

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


class Network(Trunk):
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
        super().__init__(file, architecture, numerics, adapter)
        keys = self.keys
        self.top = Layer(self, None)
        self.shows_hidden: HiddenRows | None = None

        self.tasks: list[str] = []
        pooling = 0 if target else keys.integer("pooling_type", 0, least=-1, most=1 << 32)
        self.pooling = POOLINGS.get(pooling)
        self.normalizes = keys.flag("normalize_embeddings", True)
        self.token_types: Floats | None = None

        self.vocabulary_size: int = (target or self).weights.shape("token_embd.weight")[0]
        self.context_length = keys.integer("context_length", most=MAX_CONTEXT)
        self.ctx_size = self._fitting_context(ctx_size)
        # Blocks that draft tokens for speculation come last. Answers do not depend on them.
        count = self.block_count
        most_drafts = count if target else count - 1
        drafts = keys.integer("nextn_predict_layers", 0, least=0, most=most_drafts)
        indices = range(count - drafts, count) if target else range(count - drafts)
        self.layers = [Layer(self, index) for index in indices]
        self.weights.skip(*(f"blk.{n}." for n in range(count - drafts, count)))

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
        if basis := self.bases.of("token_embd.weight", self.width):
            x = self.graph.hadamard(x, basis, inverse=True)
        if factors := self.top.factors("token_embd", (self.vocabulary_size, 0), (self.width, 0)):
            first, second, strength = factors
            [low] = self.graph.look_up(self.weights.mapped(*first), scale)
            update = Projection(self.weights.matrix(*second), scales=strength)
            self.graph.matmul(low, update, add_to=x, label="lora")
        self.graph.insert(x)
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

    def pool(
        self,
        x: Value,
        classified: str = "first",
        dense: tuple[str, ...] = ("dense_2", "dense_3"),
        activation: Activation = "tanh",
    ) -> None:
        """Ends the graph in a vector for each text, after any of the `dense` layers. A reranker has
        a classifier on its `classified` row instead, whose hidden layer has the `activation`."""
        graph = self.graph
        top = self.top
        is_reranker = self.pooling == "rank" or "cls.output.weight" in top
        self.tasks.append("rerank" if is_reranker else "embed")
        self.pooling = classified if is_reranker else self.pooling or "mean"
        x = graph.average(x) if self.pooling == "mean" else x
        for name in ("cls", "cls.output") if is_reranker else dense:
            if f"{name}.weight" in top or name == "cls.output":
                rows = self.weights.rows_of(f"{name}.weight")
                linear = top.linear(name, rows, x.width)
                [x] = graph.matmul(
                    x, linear, activation=activation if name == "cls" else "identity"
                )
            if name == "cls" and "cls.norm.weight" in top:
                x = top.layer_norm(x, "cls.norm", has_bias=False)
        # A decoder has a logit for yes and one for no.
        most_outputs = 2 if classified == "last" else 1
        if is_reranker and x.width > most_outputs:
            raise JModelsError(f"the model sorts texts into {x.width} classes; it is no reranker")
        graph.output(POOLED, graph.multiply(x))

    def _fitting_context(self, requested: int | None) -> int:
        if requested is None:
            return self.context_length
        if checked("ctx_size", requested) > self.context_length:
            log.warning("the context is %d tokens, the model's own limit", self.context_length)
        return min(requested, self.context_length)


def require_task(tasks: list[str], task: str | None) -> None:
    """Refuses to use a model for what it was not made for, and says what to use."""
    if task and task not in tasks:
        does, how, _ = TASKS[tasks[0]]
        raise JModelsError(
            f"this model {does}, through {how}; to {task}, use one such as {TASKS[task][2]}"
        )
