"""A model as a flat list of the native library's operations. native/jmodels.h defines each one.

Shapes are checked as the list is built, so C never sees a pointer with too little behind it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.kv_cache import CacheLayout, Heads
from jmodels_cli.engine.matrix import Matrix
from jmodels_cli.engine.native import lib, padded
from jmodels_cli.files.gguf_file import Tensor

Floats = NDArray[np.float32]
Activation = Literal["silu", "gelu"]


@dataclass(eq=False)
class Value:
    """A vector for each row of a batch. Its readers say which forms its writer must produce."""

    width: int
    floats: bool = False
    blocks: bool = False
    row_blocks: bool = False


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Floats | None = None


@dataclass(frozen=True)
class Rotation:
    angles: Value
    rotated: int
    adjacent: bool


@dataclass(frozen=True)
class Op:
    kind: str  # as in jm_op_kind
    fields: dict[str, Any]  # of its struct
    label: str = ""  # for profiles

    def values(self) -> Iterator[Value]:
        return (leaf for leaf in _leaves(self.fields) if isinstance(leaf, Value))


@dataclass(frozen=True)
class Lookup:
    """An embedding that stays in the file. Its rows are dequantized before each forward pass."""

    table: Tensor
    scale: float
    out: Value


@dataclass
class Graph:
    int8_activations: bool
    ops: list[Op] = field(default_factory=list)
    inputs: list[Lookup] = field(default_factory=list)
    cache: CacheLayout = field(default_factory=CacheLayout)
    token_limit: int = 1 << 31

    def embed(self, table: Matrix | Tensor, scale: float = 1) -> Value:
        rows, columns = (table.rows, table.columns) if isinstance(table, Matrix) else table.shape
        self.token_limit = min(self.token_limit, rows)
        out = Value(columns, floats=True)
        if isinstance(table, Matrix):
            self.ops.append(Op("embed", {"table": table, "out": out, "scale": scale}))
        else:
            self.inputs.append(Lookup(table, scale, out))
        return out

    def norm(self, x: Value, weight: Floats, epsilon: float, add_to: Value | None = None) -> Value:
        assert len(weight) == padded(x.width)
        out = _target(x.width, add_to)
        fields = {"in": _as_floats(x), "out": out, "weight": weight, "epsilon": epsilon}
        self.ops.append(Op("norm", {**fields, "accumulate": add_to is not None}))
        return out

    def matmul(
        self,
        x: Value,
        *linears: Linear,
        add_to: Value | None = None,
        softcap: float = 0,
        label: str = "",
    ) -> list[Value]:
        assert len(linears) <= (1 if add_to else lib.JM_MAX_PARTS)
        outs = [_target(linear.matrix.rows, add_to) for linear in linears]
        parts = [
            {**self._projection(x, linear), "out": out}
            for linear, out in zip(linears, outs, strict=True)
        ]
        fields = {"in": x, "parts": parts, "part_count": len(parts), "softcap": softcap}
        self.ops.append(Op("matmul", {**fields, "accumulate": add_to is not None}, label))
        return outs

    def gated(
        self, x: Value, gate: Linear, up: Linear, activation: Activation, label: str = ""
    ) -> Value:
        assert gate.matrix.rows == up.matrix.rows
        out = Value(up.matrix.rows)
        fields = {
            "in": x,
            "out": out,
            "gate": self._projection(x, gate),
            "up": self._projection(x, up),
        }
        self.ops.append(
            Op("gated", {**fields, "activation": getattr(lib, f"JM_{activation.upper()}")}, label)
        )
        return out

    def rotation(self, frequencies: list[int], adjacent: bool) -> Rotation:
        """`frequencies` has one for each pair of dimensions, in 2^-64 turns per position."""
        forward = np.array([frequency % (1 << 64) for frequency in frequencies], np.uint64)
        signed = np.stack([-forward, forward], axis=int(adjacent)).ravel()
        table = np.zeros(padded(len(signed)), np.uint64)
        table[: len(signed)] = signed
        angles = Value(2 * len(table), floats=True)
        self.ops.append(Op("angles", {"frequencies": table, "out": angles}))
        return Rotation(angles, len(signed), adjacent)

    def attend(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        heads: Heads,
        rotation: Rotation,
        scale: float,
        norms: tuple[Floats, Floats] | None = None,
        epsilon: float = 0,
    ) -> Value:
        """`norms` are the weights that normalize each query head and each key head."""
        assert queries.width == heads.heads * heads.key_size
        assert keys.width == heads.kv_heads * heads.key_size
        assert values.width == heads.kv_heads * heads.value_size
        assert rotation.rotated <= heads.key_size
        assert all(len(norm) == padded(heads.key_size) for norm in norms or ())
        shared = {"cache": self.cache.add(heads), "queries": _as_floats(queries)}
        preparation = {
            "keys": _as_floats(keys),
            "values": _as_floats(values),
            "angles": rotation.angles,
            "rotated": rotation.rotated,
            "adjacent": rotation.adjacent,
            "query_norm": norms[0] if norms else None,
            "key_norm": norms[1] if norms else None,
            "epsilon": epsilon,
            "scale": scale,
        }
        out = Value(heads.heads * heads.value_size, floats=True)
        self.ops += [
            Op("heads", {**shared, **preparation}),
            Op("attend", {**shared, "out": out}),
            Op("merge", {**shared, "out": out}),
        ]
        return out

    def finish(self) -> None:
        """The last operation gives the logits. Once the last keys are stored, only rows whose
        logits are wanted matter, so the others are dropped there."""
        cut = 1 + max(index for index, op in enumerate(self.ops) if op.kind == "heads")
        written = [lookup.out for lookup in self.inputs]
        written += [value for op in self.ops[:cut] for value in op.values()]
        live = {value for op in self.ops[cut:] for value in op.values()}
        carried = [value for value in dict.fromkeys(written) if value in live]
        assert not any(value.blocks or value.row_blocks for value in carried)
        self.ops.insert(cut, Op("select", {"values": carried, "count": len(carried)}))

    def multiplied_bytes(self) -> int:
        """Of the matrices that one forward pass reads from end to end."""
        leaves = (leaf for op in self.ops if op.kind != "embed" for leaf in _leaves(op.fields))
        return sum(leaf.size for leaf in leaves if isinstance(leaf, Matrix))

    @property
    def logits(self) -> Value:
        out: Value = self.ops[-1].fields["parts"][0]["out"]
        return out

    def _projection(self, x: Value, linear: Linear) -> dict[str, Any]:
        assert linear.matrix.columns == x.width
        assert linear.bias is None or len(linear.bias) == padded(linear.matrix.rows)
        if linear.matrix.row_scales is not None:
            if not x.row_blocks:
                self.ops.append(Op("quantize_rows", {"value": _as_floats(x)}))
            x.row_blocks = True
        elif linear.matrix.format.quantized and self.int8_activations:
            x.blocks = True
        else:
            x.floats = True
        return {"matrix": linear.matrix, "bias": linear.bias}


def _as_floats(value: Value) -> Value:
    value.floats = True
    return value


def _target(width: int, add_to: Value | None) -> Value:
    assert add_to is None or add_to.width == width
    return Value(width) if add_to is None else _as_floats(add_to)


def _leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree
