"""One layer of a model: finds its tensors by name and shape, and adds its simplest steps."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from jmodels_cli.architectures.layers.bases import Bases
from jmodels_cli.architectures.layers.merged import Source, in_turn
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.native import Floats, pad, padded
from jmodels_cli.engine.ops import Projection, Value
from jmodels_cli.engine.weights import Numerics, Rows, Weights
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.adapters import Adapter
from jmodels_cli.files.gguf_file import GGUFFile

MAX_LAYERS = 1024


class Trunk:
    """What all the layers of a model share."""

    block_prefix = "blk."

    def __init__(
        self, file: GGUFFile, architecture: str, numerics: Numerics, adapter: Adapter | None
    ) -> None:
        self.architecture = architecture
        self.keys = file.metadata.section(architecture)
        self.adapter = adapter
        self.numerics = replace(numerics, adapter=adapter.digest if adapter else None)
        self.weights = Weights(file.tensors | (adapter.tensors if adapter else {}), self.numerics)
        self.graph = Graph(numerics.int8_activations, numerics.int8_cache)
        self.bases = Bases(file.metadata, architecture)
        self.residual_scale = 1.0  # It multiplies whatever a block adds to its input.
        self.layers: list[Layer] = []

    @cached_property
    def width(self) -> int:
        return self.keys.integer("embedding_length")

    @cached_property
    def block_count(self) -> int:
        return self.keys.integer("block_count", most=MAX_LAYERS)

    @cached_property
    def epsilon(self) -> float:
        return self.keys.number("attention.layer_norm_rms_epsilon")

    def head_size(self, kind: str = "key") -> int:
        implied = self.width // self.layers[0].size("attention.head_count")
        return self.keys.integer(f"attention.{kind}_length", implied)


class Layer:
    """With no index, it names the tensors that are outside all layers."""

    def __init__(self, network: Trunk, index: int | None) -> None:
        # A cycle would keep a closed model's weights until the garbage collector next runs.
        self.network: Trunk = weakref.proxy(network)
        self.graph = network.graph
        self.weights = network.weights
        self.index = index or 0
        self.prefix = "" if index is None else f"{network.block_prefix}{index}."
        self._merged: dict[str, Source] = {}
        self._kept_merged: set[str] = set()  # The file has no weights under these names.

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

    def may_merge(self, sources: Mapping[str, Source]) -> bool:
        """Declares where some projections lie if their tensors are merged, and says if they are."""
        self._merged |= sources
        first, merged = next(iter(sources.items()))
        if f"{first}.weight" in self or f"{merged.name}.weight" not in self:
            return False
        if merged.name in sources and not self._has_rows(merged, "weight", -2):
            return False  # The tensor is the projection itself, unmerged.
        self._kept_merged |= sources.keys()
        return True

    def check_rows(self, name: str, rows: int, columns: int) -> None:
        """Refuses a wrong size before anything of that size is computed from it."""
        stored = self._merged[name] if name in self._kept_merged else Source(name, rows)
        self.weights.mapped(f"{self.prefix}{stored.name}.weight", stored.rows, columns)

    def linears(
        self, sizes: Mapping[str, int], columns: int, stack: tuple[int, ...] = ()
    ) -> list[Projection]:
        """Returns projections of one input, whose tensors a converter may have merged in turn."""
        self.may_merge(in_turn(sizes))
        return [self.linear(name, rows, columns, stack=stack) for name, rows in sizes.items()]

    def linear(
        self,
        name: str,
        rows: int,
        columns: int,
        part: Rows | None = None,
        stack: tuple[int, ...] = (),
        tied_to: str | None = None,
    ) -> Projection:
        """Returns a matrix with whatever it has of a bias, a scale, a basis and a LoRA update.
        `part` picks some of its rows. `stack` counts any experts."""
        sources = [Source(name, rows, part)]
        if name in self._merged:
            sources.append(self._merged[name].narrowed(part))
        stored = sources[-1] if name in self._kept_merged else sources[0]
        weights = self.weights
        stem = self.prefix + (tied_to or stored.name)
        matrix = weights.matrix(f"{stem}.weight", *stack, stored.rows, columns, part=stored.picked)
        bases = self.network.bases
        basis = bases.of(f"{stem}.weight", columns) or bases.of(
            f"{self.prefix}{name}.weight", columns
        )
        linear = Projection(matrix, basis=basis)
        if source := self._holder(sources, "bias", -1):
            bias = self.floats(f"{source.name}.bias", *stack, source.rows).reshape(-1, source.rows)
            bias = bias if source.picked is None else bias[:, np.array(source.picked)]
            linear = replace(linear, bias=np.concatenate(list(map(pad, bias))))
        # NVFP4 has a scale for a whole matrix. The others are for quantized activations.
        for unused in f"{stem}.input_scale", f"{stem}.k_scale", f"{stem}.v_scale":
            if unused in weights:
                weights.skip(unused)
        if f"{stem}.scale" in weights and name != "ffn_gate_inp":  # Gemma 4's is a norm's weight.
            linear = replace(linear, scales=weights.floats(f"{stem}.scale", *stack or [1]))
        source = self._holder(sources, "weight.lora_b", -2) or stored
        if factors := self.factors(source.name, (*stack, 0, columns), (*stack, source.rows, 0)):
            first, second, strength = factors
            update = Projection(weights.matrix(*second, part=source.picked), scales=strength)
            linear = replace(linear, low_rank=(Projection(weights.matrix(*first)), update))
        return linear

    def _holder(self, sources: list[Source], suffix: str, side: int) -> Source | None:
        """Returns the source that has such a tensor, or of two with one name, the one that fits."""
        present = [source for source in sources if f"{source.name}.{suffix}" in self]
        fitting = [source for source in present if self._has_rows(source, suffix, side)]
        return next(iter(fitting + present), None)

    def _has_rows(self, source: Source, suffix: str, side: int) -> bool:
        shape = 1, *self.weights.shape(f"{self.prefix}{source.name}.{suffix}")
        return shape[side] == source.rows

    def factors(
        self, name: str, first: tuple[int, ...], second: tuple[int, ...]
    ) -> tuple[Any, Any, Floats] | None:
        """Returns the name and shape of each factor of a matrix's LoRA update, if it has one, and
        then its scale for each expert. In the shapes that are given, 0 stands for the rank."""
        adapter = self.network.adapter
        stem = f"{self.prefix}{name}.weight"
        if not adapter or stem not in adapter.scales:
            return None
        rank = adapter.tensors[f"{stem}.lora_b"].shape[-1]
        found = []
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

    def norm(
        self,
        x: Value,
        name: str,
        add_to: Value | None = None,
        sum_scale: float = 1,
        epsilon: float | None = None,
    ) -> Value:
        weight = self.vector(f"{name}.weight", x.width)
        return self.graph.norm(x, weight, epsilon or self.network.epsilon, add_to, sum_scale)

    def bare_norm(self, x: Value, epsilon: float | None = None) -> Value:
        ones = pad(np.ones(x.width, np.float32))
        return self.graph.norm(x, ones, epsilon or self.network.epsilon)

    def layer_norm(self, x: Value, name: str, has_bias: bool = True) -> Value:
        weight = self.vector(f"{name}.weight", x.width)
        bias = np.zeros(padded(x.width), np.float32)
        if has_bias or f"{name}.bias" in self:
            bias = self.vector(f"{name}.bias", x.width)
        epsilon = self.network.keys.number("attention.layer_norm_epsilon")
        return self.graph.layer_norm(x, weight, bias, epsilon)


def with_bias(linear: Projection, bias: Floats) -> Projection:
    """Adds a bias that the file keeps under another name."""
    return replace(linear, bias=bias if linear.bias is None else linear.bias + bias)
