"""A flat list of operations from named inputs to named outputs, and the forms of its values."""

import copy
from dataclasses import dataclass
from typing import TypeVar

from jmodels_cli.engine import ops
from jmodels_cli.engine.kv_cache import CacheLayout
from jmodels_cli.engine.ops import Form, Op, Value
from jmodels_cli.engine.weights import Matrix
from jmodels_cli.files.gguf_file import Tensor

Self = TypeVar("Self", bound="OpList")


@dataclass(frozen=True)
class Lookup:
    """An embedding that stays in the file. Its rows are dequantized before each forward pass."""

    table: Tensor
    scale: float
    outs: list[Value]  # These are equal parts of a row.


class OpList:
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
        self.vector_width = 0  # A row that has a vector of its own needs this many floats.
        self.is_causal = True  # Otherwise a text cannot be split between passes.
        self.int8_activations = int8_activations

    def input(self, name: str, width: int) -> Value:
        """Declares floats that the caller gives for each row."""
        self.inputs[name] = given_value(width)
        return self.inputs[name]

    def output(self, name: str, value: Value, every_row: bool = False) -> None:
        """Declares floats that the caller gets for each wanted row, or for every row."""
        if every_row:  # The wanted rows of the value itself will move to its front.
            source = self.read(value)
            value = Value(source.width)
            self.add(ops.Multiply(source, value))
            self.for_every_row.add(value)
        self.outputs[name] = self.read(value)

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

    def finish(self) -> None:
        """Drops the rows that are not wanted, from where the last keys or states are stored."""
        needs = (op.needs_every_row() or self.for_every_row & {*op.results()} for op in self.ops)
        cut = max((at + 1 for at, needed in enumerate(needs) if needed), default=0)
        before = [*self.given(), *(value for op in self.ops[:cut] for value in op.find(Value))]
        after = {value for op in self.ops[cut:] for value in op.find(Value)}
        carried = [self.read(value) for value in dict.fromkeys(before) if value in after]
        assert carried and {*before} & {*self.outputs.values()} == self.for_every_row
        rest = self.ops[cut:]
        self.ops = self.ops[:cut]
        for value in carried:
            self.add(ops.Select(value, last=value is carried[-1]))
        # Where a block lies depends on the number of rows, so blocks are made again.
        for value in carried:
            for form in sorted(value.forms):
                self.read(value, form)
        self.ops += rest

    def up_to(self: Self, name: str) -> Self:
        """Returns a twin of a finished graph that stops at one output, and gives no other."""
        twin = copy.copy(self)
        value = self.outputs[name]
        last = max(at for at, op in enumerate(self.ops) if value in op.results())
        twin.ops = self.ops[: last + 1]
        twin.outputs = {name: value}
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

    def _target(self, width: int, add_to: Value | None, copies: int = 1) -> Value:
        assert add_to is None or (add_to.width, add_to.copies) == (width, copies)
        return Value(width, copies) if add_to is None else self.read(add_to)


def given_value(width: int) -> Value:
    return Value(width, forms={"floats"}, written=ops.FLOATS)


def _conversion(value: Value, form: Form) -> Op:
    """Copying a value onto itself quantizes it on the way."""
    assert value.copies == 1
    return ops.QuantizeRows(value) if form == "row_blocks" else ops.Multiply(value, value)
