"""Adds each kind of operation to a list.

Shapes are checked as the list is built, so C never sees a pointer with too little behind it.
"""

from dataclasses import replace
from typing import get_args

import numpy as np

from jmodels_cli.engine import ops
from jmodels_cli.engine.kv_cache import LayerCache
from jmodels_cli.engine.native import PAGE, STRIP, Floats, lib, padded
from jmodels_cli.engine.op_list import Lookup, OpList, given_value
from jmodels_cli.engine.ops import Activation, Basis, Gate, Projection, Routes, Value
from jmodels_cli.engine.parameters import (
    NO_GROWTH,
    DeltaHeads,
    DistanceBias,
    Experts,
    Growth,
    HeadNorms,
    Rotation,
    ScanHeads,
)
from jmodels_cli.engine.weights import Matrix
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import Tensor


class Graph(OpList):
    def logits(self, x: Value, head: Projection, softcap: float = 0, scale: float = 1) -> None:
        """Ends the graph in its output head. A pass may stop short of that, and give `x`."""
        [logits] = self.matmul(self.read(x), head, softcap=softcap, scale=scale, label="output")
        self.output("logits", logits)
        assert isinstance(self.ops[-1], ops.Matmul) and x not in self.outputs.values()
        self.head = self.ops[-1]
        self.read(self.head.x)
        self.head.is_checked = True  # NumPy would have to read a megabyte a token again.

    def embed(self, table: Matrix, scale: float = 1, add_to: Value | None = None) -> Value:
        self.token_limit = min(self.token_limit, table.rows)
        out = self._target(table.columns, add_to)
        self.add(ops.Embed(table, out, scale, add_to is not None))
        return out

    def look_up(self, table: Tensor, scale: float = 1, parts: int = 1) -> list[Value]:
        self.token_limit = min(self.token_limit, len(table.rows))
        outs = [given_value(table.shape[-1] // parts) for _ in range(parts)]
        self.lookups.append(Lookup(table, scale, outs))
        return outs

    def insert(self, x: Value) -> None:
        """Gives a picture's rows the next part of their vectors. The first part takes the place of
        their embedding, and later ones are added."""
        self.add(ops.Insert(self.read(x), self.vector_width, accumulate=self.vector_width > 0))
        self.vector_width += x.width

    def add_positions(self, table: Matrix, x: Value) -> None:
        self.position_limit = min(self.position_limit, table.rows)
        self.add(
            ops.Embed(table, self._target(table.columns, x), accumulate=True, by_position=True)
        )

    def norm(
        self,
        x: Value,
        weight: Floats,
        epsilon: float,
        add_to: Value | None = None,
        sum_scale: float = 1,
    ) -> Value:
        assert len(weight) == padded(x.width)
        out = self._target(x.width, add_to)
        self.add(ops.Norm(self.read(x), out, weight, epsilon, add_to is not None, sum_scale))
        return out

    def group_norm(self, x: Value, weight: Floats, epsilon: float, groups: int) -> Value:
        assert len(weight) == x.width and x.width % (groups * STRIP) == 0
        out = Value(x.width)
        self.add(ops.Norm(self.read(x), out, weight, epsilon, group=x.width // groups))
        return out

    def layer_norm(self, x: Value, weight: Floats, bias: Floats, epsilon: float) -> Value:
        assert len(bias) == len(weight) == padded(x.width)
        out = Value(x.width)
        self.add(ops.Norm(self.read(x), out, weight, epsilon, bias=bias))
        return self.read(out)

    def matmul(
        self,
        x: Value,
        *projections: Projection,
        add_to: Value | None = None,
        softcap: float = 0,
        label: str = "",
        routes: Routes | None = None,
        activation: Activation = "identity",
        scale: float = 1,
    ) -> list[Value]:
        assert len(projections) <= (1 if add_to else lib.JM_MAX_PARTS)
        parts = self._adapted(self.feed(x, *projections), projections, routes)
        outs = [self._target(part.matrix.rows, add_to, x.copies) for part in parts]
        steps = add_to is not None, softcap, routes, activation, 0 if scale == 1 else scale
        for basis in dict.fromkeys(part.basis for part in parts):
            alike = [
                replace(part, out=out, basis=None)
                for part, out in zip(parts, outs, strict=True)
                if part.basis is basis
            ]
            source = self.feed(self.hadamard(x, basis, routes=routes), *alike) if basis else x
            self.add(ops.Matmul(source, alike, len(alike), *steps), label)
        return outs

    def matmul_by_head(self, x: Value, stack: Projection, label: str) -> Value:
        """Multiplies each head of `x` by its own matrix of the stack. `join` takes the result."""
        heads = stack.matrix.stack
        size = stack.matrix.columns
        assert x.width == heads * size and size % STRIP == 0 and heads <= lib.JM_MAX_EXPERTS
        routes = Routes(heads)
        slots = Value(size, heads)
        self.add(ops.Split(self.read(x), slots, routes, heads))
        return self.matmul(slots, stack, label=label, routes=routes)[0]

    def join(self, front: Value | None, back: Value) -> Value:
        """Puts two values end to end, or if `back` has a slot for each head, each head of both."""
        heads = back.copies
        front_width = front.width if front else 0
        assert front_width % heads == 0 and (not front or front.copies == 1)
        out = Value(front_width + heads * back.width)
        self.add(ops.Join(front and self.read(front), self.read(back), out, heads))
        return out

    def hadamard(
        self, x: Value, basis: Basis, inverse: bool = False, routes: Routes | None = None
    ) -> Value:
        assert len(basis.signs) == x.width and x.width % basis.size == 0
        assert basis.size.bit_count() == 1 and STRIP <= basis.size <= lib.JM_MAX_HADAMARD
        assert basis.order is None or sorted(basis.order) == [*range(x.width // STRIP)]
        out = Value(x.width, x.copies)
        self.add(ops.Hadamard(self.read(x), out, **vars(basis), inverse=inverse, routes=routes))
        return out

    def gated(
        self,
        x: Value,
        gate: Projection,
        up: Projection,
        activation: Activation,
        label: str = "ffn_gate_up",
        routes: Routes | None = None,
        caps: tuple[float, float] = (0, 0),
    ) -> Value:
        assert gate.matrix.rows == up.matrix.rows and activation in get_args(Gate)
        if gate.basis is not up.basis:
            raise JModelsError(
                "the model rotates the input of a gate, or of its up projection alone"
            )
        gate, up = self._adapted(self.feed(x, gate, up), (gate, up), routes)
        if basis := up.basis:
            gate = replace(gate, basis=None)
            up = replace(up, basis=None)
            x = self.feed(self.hadamard(x, basis, routes=routes), gate, up)
        out = Value(up.matrix.rows, x.copies)
        self.add(ops.Gated(x, out, gate, up, activation, routes, *caps), label)
        return out

    def multiply(
        self,
        x: Value,
        activation: Activation = "identity",
        factor: Value | None = None,
        addend: Value | None = None,
        scale: float = 1,
    ) -> Value:
        """Computes activation(x) * factor, or addend + scale * that. With none of them, it copies.
        `x` may have one float for each head of the factor."""
        out = Value(factor.width if factor else x.width)
        assert out.width % x.width == 0 and (addend.width == out.width if addend else scale == 1)
        for value in filter(None, (x, factor, addend)):
            self.read(value)
        self.add(ops.Multiply(x, out, activation, factor, addend, scale))
        return out

    def clamp(self, x: Value, least: float, most: float) -> Value:
        out = Value(x.width)
        self.add(ops.Multiply(self.read(x), out, limits=np.array([least, most], np.float32)))
        return out

    def clip(
        self, x: Value, size: int, limit: float, weights: Floats | None, growth: Growth = NO_GROWTH
    ) -> Value:
        """Shortens each head of weights * x to the limit."""
        assert x.width % size == 0 and size <= lib.JM_MAX_HEAD
        assert weights is None or len(weights) == x.width
        out = Value(x.width)
        self.add(ops.Clip(self.read(x), out, weights, size, limit, growth.rate, growth.onset))
        return out

    def blend(self, states: list[Value], query: Floats) -> Value:
        if len(states) > lib.JM_MAX_STATES:
            raise JModelsError(
                f"a layer blends {len(states)} earlier states, and the limit is {lib.JM_MAX_STATES}"
            )
        out = Value(states[0].width)
        assert {state.width for state in states} == {out.width} and len(query) == padded(out.width)
        self.add(ops.Blend(list(map(self.read, states)), out, len(states), query))
        return out

    def average(self, x: Value) -> Value:
        """A sequence's last row gets the mean of all its rows, if they share a pass."""
        out = Value(x.width)
        self.add(ops.Average(self.read(x), out))
        self.is_causal = False
        return out

    def rotation(
        self,
        frequencies: list[int],
        adjacent: bool,
        magnitude: float = 1,
        axes: list[int] | None = None,
    ) -> Rotation:
        """`frequencies` has one for each pair of dimensions, in 2^-64 turns per position. `axes`
        says which of a row's three positions turns each pair."""
        forward = np.array([frequency % (1 << 64) for frequency in frequencies], np.uint64)
        signed = np.stack([-forward, forward], axis=int(adjacent)).ravel()
        table = np.zeros(padded(len(signed)), np.uint64)
        table[: len(signed)] = signed
        turned_by = None
        if axes:
            assert len(axes) == len(frequencies) and {*axes} <= {0, 1, 2}
            turned_by = np.zeros(len(table), np.int32)
            turned_by[: len(signed)] = np.stack([axes, axes], axis=int(adjacent)).ravel()
        angles = Value(2 * len(table))
        self.add(ops.Angles(table, angles, magnitude, turned_by))
        return Rotation(angles, len(signed), adjacent)

    def attend(
        self,
        cache: LayerCache,
        projections: list[Value],
        rotation: Rotation | None,
        scale: float,
        norms: HeadNorms,
        sinks: Floats | Value | None = None,
        bias: DistanceBias | None = None,
    ) -> Value:
        """`projections` are the queries, and then the keys and values unless the cache has them."""
        queries, *stored = map(self.read, projections)
        widths = [cache.kv_heads * cache.key_size, cache.kv_heads * cache.value_size]
        if cache.latent:
            assert cache.value_size % STRIP == 0 and cache.value_size <= cache.key_size
            del widths[1]
        assert queries.width == cache.heads * cache.key_size
        assert [x.width for x in stored] in (widths, [])
        assert rotation is None or rotation.rotated <= cache.key_size
        for weight in norms.query_norm, norms.key_norm:
            assert weight is None or len(weight) == padded(cache.key_size)
        if rotation and rotation.position_scales is not None:
            covered = len(rotation.position_scales) * rotation.period
            self.position_limit = min(self.position_limit, covered)
        self.is_causal &= not cache.bidirectional
        keys = stored[0] if stored else None
        values = stored[1] if len(stored) > 1 else None
        steps = vars(norms) | (vars(rotation) if rotation else {})
        self.cache.partial_floats = max(self.cache.partial_floats, cache.partial_floats)
        out = Value(cache.heads * cache.value_size)
        self.add(ops.PrepareHeads(cache, queries, keys, values, scale, **steps))
        attend = ops.Attend(cache, queries, out)
        if isinstance(sinks, Value):
            assert sinks.width == cache.heads
            attend.row_sinks = self.read(sinks)
        else:
            assert sinks is None or len(sinks) >= cache.heads
            attend.sinks = sinks
        if bias:
            attend.extent, count = bias.table.shape
            assert bias.features.width == cache.heads * count and not cache.bidirectional
            attend.distance_table = np.pad(bias.table[::-1].T, [(0, 0), (PAGE, PAGE)]).copy("C")
            attend.features = self.read(bias.features)
        self.add(attend)
        self.add(ops.Merge(**vars(attend)))
        return out

    def convolve(
        self,
        x: Value,
        kernels: Floats,
        activation: Activation,
        bias: Floats | None = None,
        row_weights: Value | None = None,
    ) -> Value:
        """`kernels` has a row for each channel, which ends with the weight of the present token.
        `row_weights` has more for each head, and starts with that one."""
        channels, taps = kernels.shape
        assert channels == x.width and (bias is None or len(bias) == padded(channels))
        weights = np.zeros((taps, padded(channels)), np.float32)
        weights[:, :channels] = kernels.T
        out = Value(channels)
        state = self.cache.add_state(weights[1:].size)
        if row_weights:
            heads, rest = divmod(self.read(row_weights).width, taps)
            assert rest == 0 and channels % (heads * STRIP) == 0
        self.add(
            ops.Convolve(self.read(x), out, weights, taps, activation, state, bias, row_weights)
        )
        return out

    def delta(
        self,
        heads: DeltaHeads,
        projections: list[Value],
        log_decays: Floats,
        norm: Floats,
        epsilon: float,
    ) -> Value:
        """`projections` are jm_delta's `in`, `gate`, `steps` and `rates`."""
        count = heads.value_heads
        size = heads.size
        assert [x.width for x in projections] == [heads.channels, count * size, count, count]
        assert len(log_decays) >= count and len(norm) == size
        x, gate, steps, rates = map(self.read, projections)
        out = Value(count * size)
        state = self.cache.add_state(count * size * size)
        self.add(
            ops.Delta(x, gate, steps, rates, out, log_decays, norm, epsilon, state, **vars(heads))
        )
        return out

    def scan(
        self, shape: ScanHeads, projections: list[Value], log_decays: Floats, skips: Floats
    ) -> Value:
        """`projections` are jm_scan's `in`, `gate` and `steps`."""
        assert [x.width for x in projections] == [shape.channels, shape.width, shape.heads]
        assert min(len(log_decays), len(skips)) >= shape.heads
        x, gate, steps = map(self.read, projections)
        out = Value(shape.width)
        state = self.cache.add_state(shape.width * shape.state_size)
        sizes = shape.heads, shape.groups, shape.state_size
        self.add(ops.Scan(x, gate, steps, out, log_decays, skips, *sizes, state))
        return out

    def mixture(
        self,
        x: Value,
        scores: Value,
        experts: Experts,
        shared: tuple[Value, Value] | None = None,
        add_to: Value | None = None,
    ) -> Value:
        """`shared` is the result of an expert for all rows, and its gate before the sigmoid."""
        gate = experts.gate
        up = experts.up
        down = experts.down
        activation = experts.activation
        first = [gate, up] if gate else [up]
        assert 0 < experts.used <= scores.width <= lib.JM_MAX_EXPERTS
        assert {part.matrix.stack for part in (*first, down)} == {scores.width}
        assert experts.scales is None or len(experts.scales) >= scores.width
        assert experts.biases is None or len(experts.biases) == padded(scores.width)
        routes = Routes(experts.used)
        slots = Value(x.width, experts.used)
        sigmoid = experts.biases, experts.unnormalized, experts.least_total
        self.add(ops.Route(self.read(scores), experts.scales, experts.used, routes, *sigmoid))
        self.add(ops.Scatter(self.feed(x, *first), slots, routes))
        matrices = [part.matrix for part in (*first, down)]
        self.add(ops.Fetch(routes, matrices, [m.size // m.stack for m in matrices], len(matrices)))
        if gate:
            hidden = self.gated(
                slots, gate, up, activation, "ffn_gate_up_exps", routes, experts.caps
            )
        else:
            [hidden] = self.matmul(
                slots, up, label="ffn_up_exps", routes=routes, activation=activation
            )
        [results] = self.matmul(hidden, down, label="ffn_down_exps", routes=routes)

        out = self._target(results.width, add_to)
        assert not shared or shared[0].width == out.width
        extra = map(self.read, shared or ())
        self.add(ops.Mix(self.read(results), out, routes, add_to is not None, *extra))
        return out

    def feed(self, x: Value, *projections: Projection) -> Value:
        """Reads `x` in the form that each of the matrices multiplies."""
        for part in *projections, *(p.low_rank[0] for p in projections if p.low_rank):
            matrix = part.matrix
            assert matrix.columns == x.width
            assert part.bias is None or len(part.bias) == matrix.stack * padded(matrix.rows)
            assert part.scales is None or len(part.scales) >= matrix.stack
            if part.basis or not (matrix.format.quantized and self.int8_activations):
                self.read(x)
            else:
                self.read(x, "row_blocks" if matrix.per_channel else "blocks")
        return x

    def _adapted(
        self, x: Value, projections: tuple[Projection, ...], routes: Routes | None
    ) -> list[Projection]:
        """Computes the LoRA updates of projections. Parts of one tensor share a first factor."""
        firsts = {p.low_rank[0].matrix: p.low_rank[0] for p in projections if p.low_rank}
        lows = self.matmul(x, *firsts.values(), label="lora", routes=routes) if firsts else []
        low_of = dict(zip(firsts, lows, strict=True))

        def adapted(part: Projection) -> Projection:
            if not part.low_rank:
                return part
            first, second = part.low_rank
            assert (second.matrix.stack, second.matrix.rows) == (
                part.matrix.stack,
                part.matrix.rows,
            )
            [update] = self.matmul(low_of[first.matrix], second, label="lora", routes=routes)
            return replace(part, addend=self.read(update), low_rank=None)

        return list(map(adapted, projections))
