"""The pieces that architectures are built from, with GGUF's names for keys and tensors."""

import math
from dataclasses import replace

from jmodels_cli.engine.graph import Activation, Floats, Graph, Linear, Rotation, Value
from jmodels_cli.engine.kv_cache import Heads
from jmodels_cli.engine.weights import Weights
from jmodels_cli.errors import JModelsError, check_integer
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.reporting import log

MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 30


class Network:
    def __init__(self, file: GGUFFile, architecture: str, policy: str) -> None:
        self.architecture = architecture
        self.keys = keys = file.metadata.section(architecture)
        self.weights = Weights(file, policy)
        self.graph = Graph(int8_activations=policy in ("packed", "per-channel"))

        if keys.integer("expert_count", 0, least=0):
            raise JModelsError("the model is a mixture of experts, which jmodels cannot run")
        self.vocabulary_size = self.weights.shape("token_embd.weight")[0]
        self.context_length = keys.integer("context_length", most=MAX_CONTEXT)
        self.width = keys.integer("embedding_length")
        self.epsilon = keys.number("attention.layer_norm_rms_epsilon")
        heads = keys.integer("attention.head_count")
        self.heads = Heads(
            heads,
            keys.integer("attention.head_count_kv", heads),
            keys.integer("attention.key_length", self.width // heads),
            keys.integer("attention.value_length", self.width // heads),
        )
        self.layer_count = keys.integer("block_count", most=MAX_LAYERS)

    def context_size(self, requested: int | None) -> int:
        if requested is None:
            return self.context_length
        if check_integer("ctx_size", requested, 1) > self.context_length:
            log.warning("the context is %d tokens, the model's own limit", self.context_length)
        return min(requested, self.context_length)

    def layers(self) -> list["Layer"]:
        return [Layer(self, f"blk.{index}.") for index in range(self.layer_count)]

    def embed(self, scale: float = 1) -> Value:
        """A table that is also the output head is looked up packed. Any other stays in the file."""
        take = self.weights.mapped if "output.weight" in self.weights else self.weights.matrix
        return self.graph.embed(take("token_embd.weight", self.vocabulary_size, self.width), scale)

    def logits(self, x: Value, softcap: float = 0) -> None:
        top = Layer(self, "")
        name = "output" if "output.weight" in self.weights else "token_embd"
        head = top.linear(name, self.vocabulary_size, self.width)
        self.graph.matmul(top.norm(x, "output_norm"), head, softcap=softcap, label="output")


class Layer:
    def __init__(self, network: Network, prefix: str) -> None:
        self._network, self._prefix = network, prefix
        self._graph, self._weights = network.graph, network.weights

    def linear(self, name: str, rows: int, columns: int) -> Linear:
        bias = f"{self._prefix}{name}.bias"
        matrix = self._weights.matrix(f"{self._prefix}{name}.weight", rows, columns)
        return Linear(matrix, self._weights.vector(bias, rows) if bias in self._weights else None)

    def norm(self, x: Value, name: str, add_to: Value | None = None) -> Value:
        return self._graph.norm(x, self._vector(name, x.width), self._network.epsilon, add_to)

    def attention(
        self,
        x: Value,
        rotation: Rotation,
        window: int = 0,
        scale: float | None = None,
        normalize_heads: bool = False,
        add_to: Value | None = None,
    ) -> Value:
        heads = replace(self._network.heads, window=window)
        size = heads.key_size
        queries, keys, values = self._graph.matmul(
            x,
            self.linear("attn_q", heads.heads * size, x.width),
            self.linear("attn_k", heads.kv_heads * size, x.width),
            self.linear("attn_v", heads.kv_heads * heads.value_size, x.width),
            label="attn_qkv",
        )
        norms = None
        if normalize_heads:
            norms = self._vector("attn_q_norm", size), self._vector("attn_k_norm", size)
        scale = scale or 1 / math.sqrt(size)  # IEEE 754 fixes a square root's every bit
        mixed = self._graph.attend(
            queries, keys, values, heads, rotation, scale, norms, self._network.epsilon
        )
        return self._project(mixed, "attn_output", add_to)

    def feed_forward(self, x: Value, activation: Activation, add_to: Value | None = None) -> Value:
        width = self._network.keys.integer("feed_forward_length")
        gate, up = self.linear("ffn_gate", width, x.width), self.linear("ffn_up", width, x.width)
        hidden = self._graph.gated(x, gate, up, activation, label="ffn_gate_up")
        return self._project(hidden, "ffn_down", add_to)

    def _project(self, x: Value, name: str, add_to: Value | None) -> Value:
        linear = self.linear(name, self._network.width, x.width)
        return self._graph.matmul(x, linear, add_to=add_to, label=name)[0]

    def _vector(self, name: str, size: int) -> Floats:
        return self._weights.vector(f"{self._prefix}{name}.weight", size)
