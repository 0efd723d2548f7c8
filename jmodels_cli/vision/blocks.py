"""A tower's blocks, which are pre-norm and attend both ways, and the steps that mergers share."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.architectures.layers.layer import Layer
from jmodels_cli.architectures.layers.merged import in_turn
from jmodels_cli.architectures.layers.rope import frequencies
from jmodels_cli.engine.kv_cache import Heads, LayerCache
from jmodels_cli.engine.native import MAX_HEAD, pad
from jmodels_cli.engine.ops import Activation, Projection, Value
from jmodels_cli.engine.parameters import HeadNorms, Rotation
from jmodels_cli.errors import JModelsError

ROW, COLUMN = 1, 2  # These are the axes of a patch's positions.
TORCH_EPSILON = 1e-5  # A LayerNorm has it unless its model gives another.
NO_LIMITS = -math.inf, math.inf


@dataclass
class Block:
    """One kind of block. What else it has, such as biases, gates and further norms, the file shows
    by its tensors."""

    activation: Activation
    is_rms: bool = False
    rotation: Rotation | None = None
    scale: float | None = None  # The default is 1 / sqrt(head size).
    normalizes_values: bool = False
    head_order: NDArray[np.intp] | None = None  # It reorders each head of the queries and keys.

    def __call__(self, layer: Layer, x: Value) -> LayerCache:
        """Adds the block's results to `x`, and returns where its keys and values lie."""
        size = head_size(layer)
        count = x.width // size
        cache = layer.graph.cache.add(Heads(count, count, size, size, bidirectional=True))
        projections = self._projections(layer, self.norm(layer, x, "ln1"), size)
        scale = self.scale or 1 / math.sqrt(size)
        y = layer.graph.attend(cache, projections, self.rotation, scale, self._norms(layer, size))
        self._add(layer, y, "attn_output", "attn_post_norm", x)

        up = "ffn_up"
        down = "ffn_down"
        if _is_exchanged(layer, x.width):
            up, down = down, up
        y = hidden(layer, self.norm(layer, x, "ln2"), up, "ffn_gate", self.activation)
        self._add(layer, y, down, "ffn_post_norm", x)
        return cache

    def norm(self, layer: Layer, x: Value, name: str) -> Value:
        if self.is_rms:
            return layer.norm(x, name)
        return layer_norm(layer, x, name, layer.network.epsilon)

    def _projections(self, layer: Layer, x: Value, size: int) -> list[Value]:
        names = "attn_q", "attn_k", "attn_v"
        layer.may_merge(in_turn(dict.fromkeys(names, x.width)))
        order = None
        if self.head_order is not None:
            order = np.arange(x.width).reshape(-1, size)[:, self.head_order].ravel()
        parts = zip(names, (order, order, None), strict=True)
        linears = {name: layer.linear(name, x.width, x.width, part) for name, part in parts}
        if any(_has_clamps(layer, name) for name in names):
            return [_clamped(layer, x, name, linear) for name, linear in linears.items()]
        return layer.graph.matmul(x, *linears.values(), label="attn_qkv")

    def _norms(self, layer: Layer, size: int) -> HeadNorms:
        query = key = None
        if "attn_q_norm.weight" in layer:
            order = np.arange(size) if self.head_order is None else self.head_order
            query = pad(layer.floats("attn_q_norm.weight", size)[order])
            key = pad(layer.floats("attn_k_norm.weight", size)[order])
        return HeadNorms(query, key, self.normalizes_values, layer.network.epsilon)

    def _add(self, layer: Layer, y: Value, name: str, post_norm: str, x: Value) -> None:
        linear = layer.linear(name, x.width, y.width)
        if f"{post_norm}.weight" in layer:
            layer.norm(_clamped(layer, y, name, linear), post_norm, add_to=x)
        else:
            layer.graph.matmul(y, linear, add_to=x, label=name)


def head_size(layer: Layer) -> int:
    width = layer.network.width
    count = layer.network.keys.integer("attention.head_count")
    if width % (4 * count) or width // count > MAX_HEAD:
        raise JModelsError(f"the projector's width of {width} does not make {count} usable heads")
    return width // count


def axial_rotation(top: Layer, base: float, axes: tuple[int, int] = (ROW, COLUMN)) -> Rotation:
    """Half of a head's pairs turn by each axis, with the same frequencies."""
    quarter = head_size(top) // 4
    table = frequencies(base, [1] * quarter) * 2
    return top.graph.rotation(table, False, axes=[axes[0]] * quarter + [axes[1]] * quarter)


def layer_norm(layer: Layer, x: Value, name: str, epsilon: float = TORCH_EPSILON) -> Value:
    weight, bias = (layer.vector(f"{name}.{part}", x.width) for part in ("weight", "bias"))
    return layer.graph.layer_norm(x, weight, bias, epsilon)


def project(layer: Layer, x: Value, name: str, activation: Activation = "identity") -> Value:
    """Multiplies by a matrix of however many rows the file gives it."""
    linear = _linear(layer, name, x.width)
    if _has_clamps(layer, name):
        y = _clamped(layer, x, name, linear)
        return y if activation == "identity" else layer.graph.multiply(y, activation)
    return layer.graph.matmul(x, linear, activation=activation, label=name)[0]


def perceptron(layer: Layer, x: Value, first: str, second: str) -> Value:
    return project(layer, project(layer, x, first, "exact_gelu"), second)


def hidden(layer: Layer, x: Value, up: str, gate: str, activation: Activation) -> Value:
    """Returns the inner vector of a feed-forward block, which may have no gate."""
    if f"{gate}.weight" not in layer:
        return project(layer, x, up, activation)
    ups = _linear(layer, up, x.width)
    gates = layer.linear(gate, ups.matrix.rows, x.width)
    if _has_clamps(layer, gate) or _has_clamps(layer, up):
        factor = _clamped(layer, x, up, ups)
        return layer.graph.multiply(_clamped(layer, x, gate, gates), activation, factor)
    return layer.graph.gated(x, gates, ups, activation)


def _linear(layer: Layer, name: str, columns: int) -> Projection:
    rows = layer.weights.rows_of(f"{layer.prefix}{name}.weight")
    return layer.linear(name, rows, columns)


def _is_exchanged(layer: Layer, width: int) -> bool:
    """Early converters gave each of the two matrices the other's name."""
    return layer.weights.shape(f"{layer.prefix}ffn_up.weight")[-1] != width


def _has_clamps(layer: Layer, name: str) -> bool:
    return any(_limits(layer, f"{name}.{side}") != NO_LIMITS for side in ("input", "output"))


def _limits(layer: Layer, stem: str) -> tuple[float, float]:
    """A limit may be infinite, unlike any weight."""

    def limit(end: str, default: float) -> float:
        if f"{stem}_{end}" not in layer:
            return default
        return float(layer.weights.mapped(f"{layer.prefix}{stem}_{end}", 1).dequantize().item())

    return limit("min", -math.inf), limit("max", math.inf)


def _clamped(layer: Layer, x: Value, name: str, linear: Projection) -> Value:
    """Gemma 4's small models were trained with limits on each matrix's input and output."""

    def within(value: Value, side: str) -> Value:
        limits = _limits(layer, f"{name}.{side}")
        return value if limits == NO_LIMITS else layer.graph.clamp(value, *limits)

    [y] = layer.graph.matmul(within(x, "input"), linear, label=name)
    return within(y, "output")
