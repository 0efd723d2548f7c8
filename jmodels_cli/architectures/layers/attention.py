"""Self-attention, from a layer's normalized input to its output projection."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.architectures.layers.merged import in_turn
from jmodels_cli.engine.kv_cache import Heads, LayerCache
from jmodels_cli.engine.ops import Projection, Value
from jmodels_cli.engine.parameters import HeadNorms, Rotation
from jmodels_cli.errors import JModelsError


@dataclass
class Attention:
    """One kind of attention layer. Calling it adds a layer of that kind."""

    rotation: Rotation | None
    window: int = 0
    scale: float | None = None  # The default is 1 / sqrt(head size).
    head_size: int | None = None  # The default is the file's.
    normalizes_heads: bool = False
    normalizes_values: bool = False
    # A sigmoid gate on the result follows each head's query, or is `attn_gate`, which has a row for
    # each head or for each channel.
    gate: Literal["after_queries", "by_head", "by_channel"] | None = None
    rotates: bool = True  # The file's own pattern comes first.
    softcap: float = 0
    has_sinks: bool = False
    bidirectional: bool = False
    sees_spans: bool = False
    last_cache: LayerCache | None = None

    def __call__(
        self, layer: Layer, x: Value, add_to: Value | None = None, reuses_cache: bool = False
    ) -> Value:
        """With `reuses_cache`, it attends to the keys and values of the last layer of its kind."""
        heads = self._heads(layer)
        if reuses_cache:
            if not self.last_cache or self.last_cache.key_size != heads.key_size:
                raise JModelsError(
                    f"layer {layer.index} shares its cache, but no layer before it has one"
                )
            cache = replace(self.last_cache, heads=heads.heads)
            layer.weights.skip(*(f"{layer.prefix}attn_{name}." for name in ("k", "v", "k_norm")))
        else:
            cache = self.last_cache = layer.graph.cache.add(heads)

        linears = self._linears(layer, heads, x.width, reuses_cache)
        projections = layer.graph.matmul(x, *linears, label="attn_qkv")
        gate = projections.pop(1) if self.gate else None
        if len(projections) == 2:  # The keys serve as the values too.
            projections.append(projections[1])
        scale = self.scale or 1 / math.sqrt(heads.key_size)  # IEEE 754 fixes a root's every bit
        norms = self._norms(layer, heads.key_size, reuses_cache)
        sinks = layer.vector("attn_sinks.weight", heads.heads) if self.has_sinks else None
        mixed = layer.graph.attend(cache, projections, self._rotation(layer), scale, norms, sinks)
        if gate:
            mixed = layer.graph.multiply(gate, "sigmoid", mixed)
        return layer.project(mixed, "attn_output", add_to)

    def _heads(self, layer: Layer) -> Heads:
        count = layer.size("attention.head_count")
        key_size = self.head_size or layer.network.head_size()
        value_size = self.head_size or layer.network.head_size("key" if self.gate else "value")
        kv_count = layer.size("attention.head_count_kv", count)
        mask = self.window, self.bidirectional
        return Heads(
            count, kv_count, key_size, value_size, *mask, self.softcap, sees_spans=self.sees_spans
        )

    def _linears(
        self, layer: Layer, heads: Heads, width: int, queries_only: bool
    ) -> list[Projection]:
        """Returns those of the queries, any gate, and then any keys and values."""
        queries = heads.heads * heads.key_size
        keys = heads.kv_heads * heads.key_size
        values = heads.kv_heads * heads.value_size
        query_rows = 2 * queries if self.gate == "after_queries" else queries
        is_merged = layer.may_merge(
            in_turn({"attn_q": query_rows, "attn_k": keys, "attn_v": values})
        )
        if self.gate == "after_queries":
            layer.check_rows("attn_q", query_rows, width)
            halves = np.arange(query_rows).reshape(heads.heads, 2, -1).swapaxes(0, 1)
            linears = [layer.linear("attn_q", query_rows, width, half.ravel()) for half in halves]
        else:
            linears = [layer.linear("attn_q", queries, width)]
        if self.gate in ("by_head", "by_channel"):
            gates = heads.heads if self.gate == "by_head" else queries
            linears.append(layer.linear("attn_gate", gates, width))
        if queries_only:
            return linears
        linears.append(layer.linear("attn_k", keys, width))
        # Gemma 4's values may be its keys, as they were before their norm and rotation.
        has_values = is_merged or "attn_v.weight" in layer
        if has_values or not self.normalizes_values or keys != values:
            linears.append(layer.linear("attn_v", values, width))
        return linears

    def _rotation(self, layer: Layer) -> Rotation | None:
        keys = layer.network.keys
        key = "attention.rope_pattern"
        if key not in keys:
            return self.rotation if self.rotates else None
        if not keys.integers(key, layer.network.block_count)[layer.index]:
            return None
        if not self.rotation:
            raise JModelsError(f"{keys.prefix}{key} rotates layer {layer.index}, which has no RoPE")
        return self.rotation

    def _norms(self, layer: Layer, size: int, queries_only: bool) -> HeadNorms:
        if not self.normalizes_heads:
            return HeadNorms()
        query = layer.vector("attn_q_norm.weight", size)
        key = None if queries_only else layer.vector("attn_k_norm.weight", size)
        return HeadNorms(query, key, self.normalizes_values, layer.network.epsilon)


def slides(layer: Layer, period: int, whole_first: bool = False) -> bool:
    """The file's pattern says which layers slide, or that every nth does not. That is the last of
    each period, or the first."""
    key = "attention.sliding_window_pattern"
    value = layer.size(key, period, least=0)
    if layer.network.keys.is_array(key):
        return bool(value)
    if value == 0:
        return True
    whole_place = 0 if whole_first else value - 1
    return layer.index % value != whole_place


def half_window(window: int) -> int:
    """An encoder's file counts its window on both sides, and a layer on one, with its own token."""
    return window // 2 + 1 if window else 0
