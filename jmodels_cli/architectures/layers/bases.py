"""The rotated weights of Ternary Bonsai, whose keys start with `prism.hadamard.`.

A matrix W is stored as W S H, where S has a sign for each column and H is a Walsh-Hadamard
transform in blocks. So its input becomes H S x first. An embedding's rows are stored as H S e.
"""

import numpy as np

from jmodels_cli.engine.native import MAX_HADAMARD, STRIP, Floats
from jmodels_cli.engine.ops import Basis
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.metadata import Metadata

PREFIX = "prism.hadamard"
KNOWN_VALUES = {
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("explicit", "identity"),
}


class Bases:
    """Gives each rotated tensor its basis. Matrices of one width share one."""

    def __init__(self, metadata: Metadata, architecture: str) -> None:
        self._keys = keys = metadata.section(PREFIX)
        self._delta_net = metadata.section(f"{architecture}.ssm")
        self.names: set[str] = set()
        self.applied: set[str] = set()
        self._made: dict[tuple[int, bool], Basis] = {}
        if "version" not in keys:
            return
        keys.integer("version", most=2)
        keys.flag("tied_output", False)  # The lack of output.weight says the same.
        for key, known in KNOWN_VALUES.items():
            if (value := keys.text(key, known[0])) not in known:
                raise JModelsError(
                    f"the model file's {PREFIX}.{key} is {value!r}, not {known[0]!r}"
                )
        self._size = keys.integer("block_size", least=STRIP, most=MAX_HADAMARD)
        if self._size.bit_count() != 1:
            raise JModelsError(f"the model file's {PREFIX}.block_size must be a power of two")
        self._regroups = keys.flag("gdn_v_grouped", False)
        self._signs = self._read_signs() if keys.text("sign_mode") == "explicit" else None
        self.names = self._listed("weight_names")
        if others := self._listed("inverse_weight_names") - {"token_embd.weight"}:
            raise JModelsError(f"jmodels cannot undo the rotation of {min(others)!r}")
        self.names |= self._listed("inverse_weight_names")

    def of(self, tensor: str, columns: int) -> Basis | None:
        if tensor not in self.names:
            return None
        self.applied.add(tensor)
        key = columns, self._regroups and tensor.endswith(".ssm_out.weight")
        if key not in self._made:
            self._made[key] = self._make(tensor, *key)
        return self._made[key]

    def check_all_applied(self, read: set[str]) -> None:
        if missed := (self.names & read) - self.applied:
            raise JModelsError(f"jmodels cannot undo the rotation of {min(missed)!r}")

    def _listed(self, key: str) -> set[str]:
        names = self._keys.strings(key) if key in self._keys else []
        return {name.decode(errors="replace") for name in names}

    def _read_signs(self) -> dict[int, Floats]:
        widths = self._keys.integers("sign_widths", None).tolist()
        values = self._keys.numbers("sign_values", sum(widths))
        if min(widths, default=1) < 1 or not np.isin(values, (-1, 1)).all():
            raise JModelsError(f"the model file's {PREFIX}.sign_values must all be 1 or -1")
        runs = np.split(values.astype(np.float32), np.cumsum(widths, dtype=int))
        return dict(zip(widths, runs, strict=False))

    def _make(self, tensor: str, columns: int, regroups: bool) -> Basis:
        if columns % self._size:
            raise JModelsError(
                f"{tensor} has {columns} columns: not whole blocks of {self._size} to rotate"
            )
        if self._signs is not None and columns not in self._signs:
            raise JModelsError(f"the model file has no signs for the {columns} columns of {tensor}")
        signs = np.ones(columns, np.float32) if self._signs is None else self._signs[columns]
        if not regroups:
            return Basis(signs, self._size)
        # The file's value heads take the key heads in turn, but it was rotated with them grouped.
        key_heads, value_heads = map(self._delta_net.integer, ("group_count", "time_step_rank"))
        if value_heads % key_heads or columns % (value_heads * STRIP):
            raise JModelsError(f"the heads of {tensor} cannot be grouped by {key_heads} keys")
        blocks = np.arange(columns // STRIP, dtype=np.int32)
        tiled = blocks.reshape(value_heads // key_heads, key_heads, -1)
        return Basis(signs, self._size, tiled.swapaxes(0, 1).flatten())


def unrotated(rows: Floats, basis: Basis | None) -> Floats:
    """Undoes the rotation of an embedding's rows for a drafter, on whose bits no answer depends."""
    if basis is None:
        return rows
    mixed = rows
    for level in range(basis.size.bit_length() - 1):
        low, high = mixed.reshape(-1, 2, 1 << level).swapaxes(0, 1)
        mixed = np.stack([low + high, low - high], axis=1)
    result: Floats = mixed.reshape(rows.shape) * basis.signs / np.float32(basis.size**0.5)
    return result
