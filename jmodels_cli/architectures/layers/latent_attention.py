"""DeepSeek's latent attention, from a layer's normalized input to its output projection.

Each head's keys and values are linear in one short latent, so only that is cached, with one rotated
key that all heads share. Queries are taken into the latent's space, and results out of it. Prefill
does the same as decode, since expanding the keys instead would round differently.
"""

from dataclasses import dataclass

import numpy as np

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.engine.kv_cache import Heads
from jmodels_cli.engine.native import STRIP
from jmodels_cli.engine.ops import Projection, Value
from jmodels_cli.engine.parameters import HeadNorms, Rotation
from jmodels_cli.errors import JModelsError


@dataclass(frozen=True)
class LatentAttention:
    rotation: Rotation
    scale: float
    rank: int  # This is the width of the latent.
    key_size: int  # These two are a head's own, outside the latent's space.
    value_size: int

    def __post_init__(self) -> None:
        if self._unrotated < 1 or self._unrotated % STRIP or self.rank % STRIP:
            raise JModelsError(
                f"a latent has {self.rank} dimensions, and a key {self._unrotated} that do not "
                f"rotate; jmodels needs multiples of {STRIP}"
            )

    @property
    def _unrotated(self) -> int:
        return self.key_size - self.rotation.rotated

    def __call__(self, layer: Layer, x: Value, add_to: Value) -> Value:
        graph = layer.graph
        rotated = self.rotation.rotated
        count = layer.size("attention.head_count")
        cache = graph.cache.add(Heads(count, 1, rotated + self.rank, self.rank, latent=True))
        compressing = layer.fused_linears("attn_kv_a_mqa", [self.rank, rotated], x.width)
        if "attn_q_a.weight" in layer:
            query_rank = layer.size("attention.q_lora_rank")
            first = layer.linear("attn_q_a", query_rank, x.width)
            y, latent, key = graph.matmul(x, first, *compressing, label="attn_qkv")
            y = layer.norm(y, "attn_q_a_norm")
            plain, turning = graph.matmul(y, *self._queries(layer, "attn_q_b", y), label="attn_q_b")
        else:
            linears = *self._queries(layer, "attn_q", x), *compressing
            plain, turning, latent, key = graph.matmul(x, *linears, label="attn_qkv")

        inward, outward = self._head_matrices(layer, count)
        queries = graph.join(turning, graph.matmul_by_head(plain, inward, "attn_k_b"))
        keys = graph.join(key, layer.norm(latent, "attn_kv_a_norm"))
        mixed = graph.attend(cache, [queries, keys], self.rotation, self.scale, HeadNorms())
        values = graph.join(None, graph.matmul_by_head(mixed, outward, "attn_v_b"))
        return layer.project(values, "attn_output", add_to)

    def _queries(self, layer: Layer, name: str, x: Value) -> list[Projection]:
        """Returns the dimensions of every head that do not rotate, and then those that do."""
        total = layer.size("attention.head_count") * self.key_size
        layer.check_rows(name, total, x.width)
        parts = np.hsplit(np.arange(total).reshape(-1, self.key_size), [self._unrotated])
        return [layer.linear(name, total, x.width, part.ravel()) for part in parts]

    def _head_matrices(self, layer: Layer, count: int) -> tuple[Projection, Projection]:
        if "attn_k_b.weight" in layer or "attn_kv_b.weight" not in layer:
            layer.weights.skip(f"{layer.prefix}attn_kv_b.weight")  # Some files have both forms.
            inward = layer.linear("attn_k_b", self.rank, self._unrotated, stack=(count,))
            return inward, layer.linear("attn_v_b", self.value_size, self.rank, stack=(count,))
        # An older file has the matrix that expands a latent to each head's key and value.
        rows = self._unrotated + self.value_size
        stack = f"{layer.prefix}attn_kv_b.weight", count, rows, self.rank
        keys = layer.weights.transposed(*stack, range(self._unrotated))
        values = layer.weights.stacked(*stack, range(self._unrotated, rows))
        return Projection(keys), Projection(values)
