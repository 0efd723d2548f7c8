"""The native library's operations, as typed data.

Each class has the fields of its struct in native/abi/operations.h, which says what it computes.
`x` stands for the struct's `in`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.kv_cache import LayerCache
from jmodels_cli.engine.native import Bytes, Floats
from jmodels_cli.engine.weights import Matrix

Gate = Literal["silu", "gelu", "exact_gelu", "clamped_swiglu", "capped_swiglu"]
Activation = Literal[Gate, "identity", "sigmoid", "tanh", "squared_relu"]
Form = Literal["floats", "blocks", "row_blocks"]  # These are the pointers of a jm_value.
FLOATS: frozenset[Form] = frozenset(["floats"])
FLOATS_AND_BLOCKS: frozenset[Form] = frozenset(["floats", "blocks"])

T = TypeVar("T")


@dataclass(eq=False)
class Value:
    """A vector for each row of a batch."""

    width: int
    copies: int = 1  # A row has one slot for each expert that it chose.
    forms: set[Form] = field(default_factory=set)  # Its readers need these, so they get buffers.
    written: frozenset[Form] = frozenset()  # Its latest writer fills these, if they have buffers.


class Routes(Value):
    """A jm_routes. Its width is the number of experts that a row chooses."""


@dataclass(eq=False)
class Op:
    KIND: ClassVar[str]  # It names a member of jm_op_kind.
    WRITES: ClassVar[frozenset[Form]] = FLOATS_AND_BLOCKS
    RESULT: ClassVar[str] = "out"  # This field holds what it writes.

    def results(self) -> list[Value]:
        return [vars(self)[self.RESULT]]

    def needs_every_row(self) -> bool:
        """Says whether it stores keys or a recurrent state, which no row may skip."""
        return vars(self).get("keys") is not None or "state" in vars(self)

    def find(self, kind: type[T]) -> Iterator[T]:
        """Yields all its values, or all its matrices."""
        for item in vars(self).values():
            for part in item if isinstance(item, list) else [item]:
                leaves = vars(part).values() if isinstance(part, Projection) else [part]
                yield from (leaf for leaf in leaves if isinstance(leaf, kind))


@dataclass(eq=False)
class Embed(Op):
    KIND = "embed"
    WRITES = FLOATS
    table: Matrix
    out: Value
    scale: float = 1
    accumulate: bool = False
    by_position: bool = False


@dataclass(eq=False)
class Insert(Op):
    KIND = "insert"
    WRITES = FLOATS
    out: Value
    offset: int
    accumulate: bool


@dataclass(eq=False)
class Norm(Op):
    KIND = "norm"
    x: Value
    out: Value
    weight: Floats
    epsilon: float
    accumulate: bool = False
    sum_scale: float = 1
    bias: Floats | None = None
    group: int = 0


@dataclass(eq=False)
class QuantizeRows(Op):
    KIND = "quantize_rows"
    WRITES = frozenset(["row_blocks"])
    RESULT = "value"
    value: Value


@dataclass(frozen=True, eq=False)
class Basis:
    """The signed Walsh-Hadamard basis in which a matrix takes its input, as in jm_hadamard."""

    signs: Floats
    size: int
    order: NDArray[np.int32] | None = None


@dataclass(frozen=True)
class Projection:
    matrix: Matrix
    bias: Floats | None = None
    out: Value | None = None  # A graph sets it when a Matmul takes the projection.
    scales: Floats | None = None
    addend: Value | None = None
    # The two factors of a LoRA update. A graph turns them into operations that give the addend.
    low_rank: "tuple[Projection, Projection] | None" = None
    basis: Basis | None = None  # A graph turns it into an operation too.


@dataclass(eq=False)
class Matmul(Op):
    KIND = "matmul"
    x: Value
    parts: list[Projection]
    part_count: int
    accumulate: bool
    softcap: float
    routes: Routes | None
    activation: Activation = "identity"
    scale: float = 0
    is_checked: bool = False

    def results(self) -> list[Value]:
        return [part.out for part in self.parts if part.out]


@dataclass(eq=False)
class Gated(Op):
    KIND = "gated"
    x: Value
    out: Value
    gate: Projection
    up: Projection
    activation: Activation
    routes: Routes | None
    gate_cap: float = 0
    up_cap: float = 0


@dataclass(eq=False)
class Multiply(Op):
    KIND = "multiply"
    x: Value
    out: Value
    activation: Activation = "identity"
    factor: Value | None = None
    addend: Value | None = None
    scale: float = 1
    limits: Floats | None = None


@dataclass(eq=False)
class Hadamard(Op):
    KIND = "hadamard"
    x: Value
    out: Value
    signs: Floats
    size: int
    order: NDArray[np.int32] | None
    inverse: bool
    routes: Routes | None


@dataclass(eq=False)
class Split(Op):
    KIND = "split"
    x: Value
    out: Value
    routes: Routes
    heads: int


@dataclass(eq=False)
class Join(Op):
    KIND = "join"
    WRITES = FLOATS
    front: Value | None
    x: Value
    out: Value
    heads: int


@dataclass(eq=False)
class Clip(Op):
    KIND = "clip"
    WRITES = FLOATS
    x: Value
    out: Value
    weights: Floats | None
    size: int
    limit: float
    growth: float
    onset: int


@dataclass(eq=False)
class Blend(Op):
    KIND = "blend"
    states: list[Value]
    out: Value
    count: int
    query: Floats


@dataclass(eq=False)
class Angles(Op):
    KIND = "angles"
    WRITES = FLOATS
    frequencies: NDArray[np.uint64]
    out: Value
    magnitude: float
    axes: NDArray[np.int32] | None


@dataclass(eq=False)
class PrepareHeads(Op):
    KIND = "heads"
    WRITES = FLOATS
    RESULT = "queries"
    cache: LayerCache
    queries: Value
    keys: Value | None
    values: Value | None
    scale: float
    query_norm: Floats | None = None
    key_norm: Floats | None = None
    normalize_values: bool = False
    epsilon: float = 0
    angles: Value | None = None
    rotated: int = 0
    adjacent: bool = False
    position_scales: Floats | None = None
    period: int = 0


@dataclass(eq=False)
class Attend(Op):
    KIND = "attend"
    WRITES = FLOATS
    cache: LayerCache
    queries: Value
    out: Value
    sinks: Floats | None = None
    row_sinks: Value | None = None
    distance_table: Floats | None = None
    extent: int = 0
    features: Value | None = None


class Merge(Attend):
    KIND = "merge"
    WRITES = FLOATS_AND_BLOCKS


@dataclass(eq=False)
class Convolve(Op):
    KIND = "convolve"
    x: Value
    out: Value
    weights: Floats
    taps: int
    activation: Activation
    state: int
    bias: Floats | None = None
    row_weights: Value | None = None


@dataclass(eq=False)
class Delta(Op):
    KIND = "delta"
    x: Value
    gate: Value
    steps: Value
    rates: Value
    out: Value
    log_decays: Floats
    norm: Floats
    epsilon: float
    state: int
    key_heads: int
    value_heads: int
    size: int
    grouped: bool = False


@dataclass(eq=False)
class Scan(Op):
    KIND = "scan"
    x: Value
    gate: Value
    steps: Value
    out: Value
    log_decays: Floats
    skips: Floats
    heads: int
    groups: int
    state_size: int
    state: int


@dataclass(eq=False)
class Route(Op):
    KIND = "route"
    WRITES = frozenset()
    RESULT = "routes"
    scores: Value
    scales: Floats | None
    used: int
    routes: Routes
    biases: Floats | None = None
    unnormalized: bool = False
    least_total: float = 2**-14


@dataclass(eq=False)
class Scatter(Op):
    KIND = "scatter"
    x: Value
    out: Value
    routes: Routes


@dataclass(eq=False)
class Fetch(Op):
    KIND = "fetch"
    routes: Routes
    matrices: list[Matrix]
    expert_bytes: list[int]
    matrix_count: int

    def results(self) -> list[Value]:
        return []


@dataclass(eq=False)
class Mix(Op):
    KIND = "mix"
    WRITES = FLOATS
    x: Value
    out: Value
    routes: Routes
    accumulate: bool
    shared: Value | None = None
    shared_gate: Value | None = None


@dataclass(eq=False)
class Average(Op):
    KIND = "average"
    WRITES = FLOATS
    x: Value
    out: Value

    def needs_every_row(self) -> bool:
        return True


@dataclass(eq=False)
class Select(Op):
    KIND = "select"
    WRITES = FLOATS
    RESULT = "value"
    value: Value
    last: bool


@dataclass(eq=False)
class MakeSketch(Op):
    KIND = "sketch"
    head: Matrix
    centres: Floats
    factors: Floats
    sketch: Bytes

    def results(self) -> list[Value]:
        return []


@dataclass(eq=False)
class Score(Op):
    KIND = "score"
    x: Value
    sketch: Bytes
    strips: int
    scores: Floats

    def results(self) -> list[Value]:
        return []


@dataclass(eq=False)
class Shortlist(Op):
    KIND = "shortlist"
    x: Value
    head: Matrix
    scale: float
    softcap: float
    panels: NDArray[np.int32]
    count: int
    logits: Floats

    def results(self) -> list[Value]:
        return []


@dataclass(eq=False)
class Moments(Op):
    KIND = "moments"
    x: Value
    sums: Floats
    routes: Routes | None

    def results(self) -> list[Value]:
        return []
