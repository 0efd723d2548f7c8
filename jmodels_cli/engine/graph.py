"""A model as a flat list of the native library's operations. native/jmodels.h defines each one.

Shapes are checked as the list is built, so C never sees a pointer with too little behind it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.kv_cache import CacheLayout
from jmodels_cli.engine.matrix import Matrix
from jmodels_cli.engine.native import lib, padded
from jmodels_cli.files.tensor import Tensor

Floats = NDArray[np.float32]
Activation = Literal["identity", "silu", "gelu", "sigmoid"]


@dataclass(eq=False)
class Value:
    """A vector for each row of a batch. Its readers say which forms its writer must produce."""

    width: int
    floats: bool = False
    blocks: bool = False
    row_blocks: bool = False
    copies: int = 1  # slots for each row: one for each expert that it chose


class Routes(Value):
    """As jm_routes. Its width is the number of experts that a row chooses."""


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Floats | None = None


@dataclass(frozen=True)
class Op:
    kind: str  # as in jm_op_kind
    fields: dict[str, Any]  # of its struct
    label: str = ""  # for profiles
    remembers: bool = False  # it leaves something in the sequence, so it needs every row

    def values(self) -> Iterator[Value]:
        return (leaf for leaf in _leaves(self.fields) if isinstance(leaf, Value))


@dataclass(frozen=True)
class Lookup:
    """An embedding that stays in the file. Its rows are dequantized before each forward pass."""

    table: Tensor
    scale: float
    outs: list[Value]  # equal parts of a row


@dataclass
class Graph:
    int8_activations: bool
    ops: list[Op] = field(default_factory=list)
    inputs: list[Lookup] = field(default_factory=list)
    cache: CacheLayout = field(default_factory=CacheLayout)
    token_limit: int = 1 << 31
    position_limit: int = 1 << 31

    def embed(self, table: Matrix, scale: float = 1) -> Value:
        self.token_limit = min(self.token_limit, table.rows)
        out = Value(table.columns, floats=True)
        self.ops.append(Op("embed", {"table": table, "out": out, "scale": scale}))
        return out

    def look_up(self, table: Tensor, scale: float = 1, parts: int = 1) -> list[Value]:
        self.token_limit = min(self.token_limit, len(table.rows))
        outs = [Value(table.shape[-1] // parts, floats=True) for _ in range(parts)]
        self.inputs.append(Lookup(table, scale, outs))
        return outs

    def add_positions(self, table: Matrix, x: Value) -> None:
        self.position_limit = min(self.position_limit, table.rows)
        fields = {"table": table, "out": target(table.columns, x), "scale": 1}
        self.ops.append(Op("embed", {**fields, "adds_position": True}))

    def norm(
        self,
        x: Value,
        weight: Floats,
        epsilon: float,
        add_to: Value | None = None,
        sum_scale: float = 1,
    ) -> Value:
        assert len(weight) == padded(x.width)
        out = target(x.width, add_to)
        fields = {"in": as_floats(x), "out": out, "weight": weight, "epsilon": epsilon}
        accumulation = {"accumulate": add_to is not None, "sum_scale": sum_scale}
        self.ops.append(Op("norm", fields | accumulation))
        return out

    def layer_norm(self, x: Value, weight: Floats, bias: Floats, epsilon: float) -> Value:
        assert len(bias) == len(weight)
        out = as_floats(self.norm(x, weight, epsilon))
        self.ops[-1].fields["bias"] = bias
        return out

    def matmul(
        self,
        x: Value,
        *linears: Linear,
        add_to: Value | None = None,
        softcap: float = 0,
        label: str = "",
        routes: Routes | None = None,
    ) -> list[Value]:
        assert len(linears) <= (1 if add_to else lib.JM_MAX_PARTS)
        outs = [target(linear.matrix.rows, add_to, x.copies) for linear in linears]
        parts = [
            {**self._projection(x, linear), "out": out}
            for linear, out in zip(linears, outs, strict=True)
        ]
        fields = {"in": x, "parts": parts, "part_count": len(parts), "softcap": softcap}
        self.ops.append(
            Op("matmul", {**fields, "accumulate": add_to is not None, "routes": routes}, label)
        )
        return outs

    def gated(
        self,
        x: Value,
        gate: Linear,
        up: Linear,
        activation: Activation,
        label: str = "ffn_gate_up",
        routes: Routes | None = None,
    ) -> Value:
        assert gate.matrix.rows == up.matrix.rows and activation in ("silu", "gelu")
        out = Value(up.matrix.rows, copies=x.copies)
        parts = {"gate": self._projection(x, gate), "up": self._projection(x, up)}
        fields = {"in": x, "out": out, "activation": activation, "routes": routes}
        self.ops.append(Op("gated", {**fields, **parts}, label))
        return out

    def multiply(
        self, x: Value, activation: Activation = "identity", factor: Value | None = None
    ) -> Value:
        """activation(x) * factor. With neither, it is a copy."""
        assert factor is None or factor.width == x.width
        out = Value(x.width)
        fields = {"in": as_floats(x), "factor": factor and as_floats(factor), "out": out}
        self.ops.append(Op("multiply", {**fields, "activation": activation}))
        return out

    def finish(self) -> None:
        """The last operation gives the logits. Once the last keys or states are stored, only rows
        whose logits are wanted matter, so the others are dropped there."""
        cut = 1 + max(index for index, op in enumerate(self.ops) if op.remembers)
        written = [out for lookup in self.inputs for out in lookup.outs]
        written += [value for op in self.ops[:cut] for value in op.values()]
        live = {value for op in self.ops[cut:] for value in op.values()}
        carried = [as_floats(value) for value in dict.fromkeys(written) if value in live]
        moves = [Op("select", {"value": value, "last": value is carried[-1]}) for value in carried]
        # Where a block lies depends on the number of rows, so blocks are made again.
        moves += [Op("multiply", {"in": value, "out": value}) for value in carried if value.blocks]
        moves += [Op("quantize_rows", {"value": value}) for value in carried if value.row_blocks]
        self.ops[cut:cut] = moves

    def multiplied_bytes(self) -> int:
        """Of the matrices that one token reads from end to end."""
        total = 0
        for op in self.ops:
            used = op.fields["routes"].width if op.fields.get("routes") else 1
            matrices = [leaf for leaf in _leaves(op.fields) if isinstance(leaf, Matrix)]
            total += sum(m.size // m.stack * used for m in matrices if op.kind != "embed")
        return total

    @property
    def logits(self) -> Value:
        out: Value = self.ops[-1].fields["parts"][0]["out"]
        return out

    def _projection(self, x: Value, linear: Linear) -> dict[str, Any]:
        assert linear.matrix.columns == x.width
        assert linear.bias is None or len(linear.bias) == padded(linear.matrix.rows)
        if linear.matrix.row_scales is not None:
            if not x.row_blocks:
                self.ops.append(Op("quantize_rows", {"value": as_floats(x)}))
            x.row_blocks = True
        elif linear.matrix.format.quantized and self.int8_activations:
            x.blocks = True
        else:
            x.floats = True
        return {"matrix": linear.matrix, "bias": linear.bias}


def as_floats(value: Value) -> Value:
    value.floats = True
    return value


def target(width: int, add_to: Value | None, copies: int = 1) -> Value:
    assert add_to is None or (add_to.width, add_to.copies) == (width, copies)
    return Value(width, copies=copies) if add_to is None else as_floats(add_to)


def _leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree
