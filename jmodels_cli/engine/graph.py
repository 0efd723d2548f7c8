"""Builds a flat list of operations from named inputs to named outputs.

Shapes are checked as the list is built, so C never sees a pointer with too little behind it.
"""

import copy
from dataclasses import dataclass, replace

import numpy as np

from jmodels_cli.engine import ops
from jmodels_cli.engine.kv_cache import CacheLayout, LayerCache
from jmodels_cli.engine.native import STRIP, Floats, lib, padded
from jmodels_cli.engine.ops import Activation, Form, Op, Projection, Routes, Value
from jmodels_cli.engine.weights import Matrix
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import Tensor


@dataclass(frozen=True)
class Lookup:
    """An embedding that stays in the file. Its rows are dequantized before each forward pass."""

    table: Tensor
    scale: float
    outs: list[Value]  # These are equal parts of a row.


@dataclass(frozen=True)
class Rotation:
    angles: Value
    rotated: int
    adjacent: bool
    position_scales: Floats | None = None  # Queries take one of these for each period.
    period: int = 0


@dataclass(frozen=True)
class HeadNorms:
    """The weights that normalize each head. Values are normalized without any."""

    query_norm: Floats | None = None
    key_norm: Floats | None = None
    normalize_values: bool = False
    epsilon: float = 0


@dataclass(frozen=True)
class DeltaHeads:
    key_heads: int
    value_heads: int
    size: int

    def __post_init__(self) -> None:
        if self.size % STRIP or self.size > lib.JM_MAX_HEAD:
            raise JModelsError(
                f"a DeltaNet head has {self.size} dimensions, "
                f"and jmodels needs a multiple of {STRIP} up to {lib.JM_MAX_HEAD}"
            )

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values together."""
        return (2 * self.key_heads + self.value_heads) * self.size


@dataclass(frozen=True)
class ScanHeads:
    """The shape of a Mamba-2 layer."""

    width: int
    heads: int
    groups: int
    state_size: int

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % (self.groups * STRIP) or self.state_size % 2:
            raise JModelsError(
                f"a Mamba-2 layer has {self.width} channels in {self.heads} heads and "
                f"{self.groups} groups, with a state of {self.state_size}; jmodels needs equal "
                f"heads, groups of a multiple of {STRIP} channels, and an even state"
            )

    @property
    def channels(self) -> int:
        """The width of x, B and C together."""
        return self.width + 2 * self.groups * self.state_size


@dataclass(frozen=True)
class Experts:
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    used: int  # Each row chooses this many.
    scales: Floats | None = None  # Each expert's result has a factor of its own.
    biases: Floats | None = None  # With these, routing is by sigmoid, as jm_route says.
    unnormalized: bool = False


class Graph:
    """Token ids and positions are always inputs, since every row of a batch has them."""

    def __init__(self, int8_activations: bool, int8_cache: bool = False) -> None:
        self.ops: list[Op] = []
        self.labels: dict[Op, str] = {}  # Profiles add times up under these.
        self.inputs: dict[str, Value] = {}
        self.lookups: list[Lookup] = []
        self.outputs: dict[str, Value] = {}
        self.for_every_row: set[Value] = set()
        self.head: ops.Matmul | None = None  # It gives the logits, and is the last operation.
        self.cache = CacheLayout(int8_cache)
        self.token_limit = self.position_limit = 1 << 31
        self.ahead = 0  # A row is rotated as if it stood this many positions further on.
        self.is_causal = True  # Otherwise a text cannot be split between passes.
        self.int8_activations = int8_activations

    def input(self, name: str, width: int) -> Value:
        """Declares floats that the caller gives for each row."""
        self.inputs[name] = _given(width)
        return self.inputs[name]

    def output(self, name: str, value: Value, every_row: bool = False) -> None:
        """Declares floats that the caller gets for each wanted row, or for every row."""
        if every_row:  # The wanted rows of the value itself will move to its front.
            self.for_every_row.add(value := self.multiply(value))
        self.outputs[name] = self.read(value)

    def logits(self, x: Value, head: Projection, softcap: float = 0, scale: float = 1) -> None:
        """Ends the graph in its output head. A pass may stop short of that, and give `x`."""
        [logits] = self.matmul(self.read(x), head, softcap=softcap, scale=scale, label="output")
        self.output("logits", logits)
        assert isinstance(self.ops[-1], ops.Matmul) and x not in self.outputs.values()
        self.head = self.ops[-1]
        self.head.is_checked = True  # NumPy would have to read a megabyte a token again.

    def add(self, op: Op, label: str = "") -> None:
        self.ops.append(op)
        self.labels[op] = label or op.KIND
        for value in op.results():
            value.written = op.WRITES
            if op.WRITES == ops.FLOATS:
                value.forms.add("floats")

    def read(self, value: Value, form: Form = "floats") -> Value:
        """Asks for a value in one form, and converts it if its writer cannot give that one."""
        if form not in value.written:
            assert form != "floats"
            written = self.read(value).written
            self.add(_conversion(value, form))
            value.written |= written
        value.forms.add(form)
        return value

    def embed(self, table: Matrix, scale: float = 1, add_to: Value | None = None) -> Value:
        self.token_limit = min(self.token_limit, table.rows)
        out = self._target(table.columns, add_to)
        self.add(ops.Embed(table, out, scale, add_to is not None))
        return out

    def look_up(self, table: Tensor, scale: float = 1, parts: int = 1) -> list[Value]:
        self.token_limit = min(self.token_limit, len(table.rows))
        outs = [_given(table.shape[-1] // parts) for _ in range(parts)]
        self.lookups.append(Lookup(table, scale, outs))
        return outs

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
        self.add(ops.Norm(self.read(x), out := Value(x.width), weight, epsilon, bias=bias))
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
        parts = [replace(p, out=self._target(p.matrix.rows, add_to, x.copies)) for p in parts]
        steps = add_to is not None, softcap, routes, activation, 0 if scale == 1 else scale
        self.add(op := ops.Matmul(x, parts, len(parts), *steps), label)
        return op.results()

    def gated(
        self,
        x: Value,
        gate: Projection,
        up: Projection,
        activation: Activation,
        label: str = "ffn_gate_up",
        routes: Routes | None = None,
    ) -> Value:
        assert gate.matrix.rows == up.matrix.rows
        assert activation in ("silu", "gelu", "clamped_swiglu")
        gate, up = self._adapted(self.feed(x, gate, up), (gate, up), routes)
        out = Value(up.matrix.rows, x.copies)
        self.add(ops.Gated(x, out, gate, up, activation, routes), label)
        return out

    def multiply(
        self, x: Value, activation: Activation = "identity", factor: Value | None = None
    ) -> Value:
        """Computes activation(x) * factor. With neither, it copies."""
        assert factor is None or factor.width == x.width
        out = Value(x.width)
        self.add(ops.Multiply(self.read(x), out, activation, factor and self.read(factor)))
        return out

    def average(self, x: Value) -> Value:
        """A sequence's last row gets the mean of all its rows, if they share a pass."""
        self.add(ops.Average(self.read(x), out := Value(x.width)))
        self.is_causal = False
        return out

    def rotation(self, frequencies: list[int], adjacent: bool, magnitude: float = 1) -> Rotation:
        """`frequencies` has one for each pair of dimensions, in 2^-64 turns per position."""
        forward = np.array([frequency % (1 << 64) for frequency in frequencies], np.uint64)
        signed = np.stack([-forward, forward], axis=int(adjacent)).ravel()
        table = np.zeros(padded(len(signed)), np.uint64)
        table[: len(signed)] = signed
        self.add(ops.Angles(table, angles := Value(2 * len(table)), magnitude, self.ahead))
        return Rotation(angles, len(signed), adjacent)

    def attend(
        self,
        cache: LayerCache,
        projections: list[Value],
        rotation: Rotation | None,
        scale: float,
        norms: HeadNorms,
        sinks: Floats | None = None,
    ) -> Value:
        """`projections` are the queries, and then the keys and values unless the cache has them."""
        queries, *stored = map(self.read, projections)
        widths = [cache.kv_heads * cache.key_size, cache.kv_heads * cache.value_size]
        assert queries.width == cache.heads * cache.key_size
        assert [x.width for x in stored] in (widths, [])
        assert rotation is None or rotation.rotated <= cache.key_size
        for weight in norms.query_norm, norms.key_norm:
            assert weight is None or len(weight) == padded(cache.key_size)
        assert sinks is None or len(sinks) >= cache.heads
        if rotation and rotation.position_scales is not None:
            covered = len(rotation.position_scales) * rotation.period
            self.position_limit = min(self.position_limit, covered)
        self.is_causal &= not cache.bidirectional
        keys, values = stored or (None, None)
        steps = vars(norms) | (vars(rotation) if rotation else {})
        self.cache.partial_floats = max(self.cache.partial_floats, cache.partial_floats)
        out = Value(cache.heads * cache.value_size)
        self.add(ops.PrepareHeads(cache, queries, keys, values, scale, **steps))
        self.add(ops.Attend(cache, queries, out, sinks))
        self.add(ops.Merge(cache, queries, out, sinks))
        return out

    def convolve(
        self, x: Value, kernels: Floats, activation: Activation, bias: Floats | None = None
    ) -> Value:
        """`kernels` has a row for each channel, which ends with the weight of the present token."""
        channels, taps = kernels.shape
        assert channels == x.width and (bias is None or len(bias) == padded(channels))
        weights = np.zeros((taps, padded(channels)), np.float32)
        weights[:, :channels] = kernels.T
        out, state = Value(channels), self.cache.add_state(weights[1:].size)
        self.add(ops.Convolve(self.read(x), out, weights, taps, activation, state, bias))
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
        count, size = heads.value_heads, heads.size
        assert [x.width for x in projections] == [heads.channels, count * size, count, count]
        assert len(log_decays) >= count and len(norm) == size
        x, gate, steps, rates = map(self.read, projections)
        out, state = Value(count * size), self.cache.add_state(count * size * size)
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
        out, state = Value(shape.width), self.cache.add_state(shape.width * shape.state_size)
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
        gate, up, down, activation = experts.gate, experts.up, experts.down, experts.activation
        first = [gate, up] if gate else [up]
        assert 0 < experts.used <= scores.width <= lib.JM_MAX_EXPERTS
        assert {part.matrix.stack for part in (*first, down)} == {scores.width}
        assert experts.scales is None or len(experts.scales) >= scores.width
        assert experts.biases is None or len(experts.biases) == padded(scores.width)
        routes, slots = Routes(experts.used), Value(x.width, experts.used)
        sigmoid = experts.biases, experts.unnormalized
        self.add(ops.Route(self.read(scores), experts.scales, experts.used, routes, *sigmoid))
        self.add(ops.Scatter(self.feed(x, *first), slots, routes))
        matrices = [part.matrix for part in (*first, down)]
        self.add(ops.Fetch(routes, matrices, [m.size // m.stack for m in matrices], len(matrices)))
        if gate:
            hidden = self.gated(slots, gate, up, activation, "ffn_gate_up_exps", routes)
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

    def finish(self) -> None:
        """Drops the rows that are not wanted, from where the last keys or states are stored."""
        needs = (op.needs_every_row() or self.for_every_row & {*op.results()} for op in self.ops)
        cut = max((at + 1 for at, needed in enumerate(needs) if needed), default=0)
        before = [*self.given(), *(value for op in self.ops[:cut] for value in op.find(Value))]
        after = {value for op in self.ops[cut:] for value in op.find(Value)}
        carried = [self.read(value) for value in dict.fromkeys(before) if value in after]
        assert carried and {*before} & {*self.outputs.values()} == self.for_every_row
        self.ops, rest = self.ops[:cut], self.ops[cut:]
        for value in carried:
            self.add(ops.Select(value, last=value is carried[-1]))
        # Where a block lies depends on the number of rows, so blocks are made again.
        for value in carried:
            for form in sorted(value.forms):
                self.read(value, form)
        self.ops += rest

    def up_to(self, name: str) -> "Graph":
        """Returns a twin of a finished graph that stops at one output, and gives no other."""
        twin, value = copy.copy(self), self.outputs[name]
        last = max(at for at, op in enumerate(self.ops) if value in op.results())
        twin.ops, twin.outputs = self.ops[: last + 1], {name: value}
        twin.head = None
        return twin

    def given(self) -> list[Value]:
        """Lists the values that Python fills before a forward pass."""
        return [*self.inputs.values(), *(out for lookup in self.lookups for out in lookup.outs)]

    def multiplied_bytes(self) -> int:
        """Adds up the matrices that one token reads from end to end."""
        return sum(
            matrix.size // matrix.stack * (op.routes.width if op.routes else 1)
            for op in self.ops
            if isinstance(op, ops.Matmul | ops.Gated)
            for matrix in op.find(Matrix)
        )

    def feed(self, x: Value, *projections: Projection) -> Value:
        """Reads `x` in the form that each of the matrices multiplies."""
        for part in *projections, *(p.low_rank[0] for p in projections if p.low_rank):
            matrix = part.matrix
            assert matrix.columns == x.width
            assert part.bias is None or len(part.bias) == matrix.stack * padded(matrix.rows)
            assert part.scales is None or len(part.scales) >= matrix.stack
            is_int8 = matrix.format.quantized and self.int8_activations
            self.read(x, "row_blocks" if matrix.per_channel else "blocks" if is_int8 else "floats")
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

    def _target(self, width: int, add_to: Value | None, copies: int = 1) -> Value:
        assert add_to is None or (add_to.width, add_to.copies) == (width, copies)
        return Value(width, copies) if add_to is None else self.read(add_to)


def _given(width: int) -> Value:
    return Value(width, forms={"floats"}, written=ops.FLOATS)


def _conversion(value: Value, form: Form) -> Op:
    """Copying a value onto itself quantizes it on the way."""
    assert value.copies == 1
    return ops.QuantizeRows(value) if form == "row_blocks" else ops.Multiply(value, value)
