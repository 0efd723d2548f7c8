"""A matrix in panels, as the kernels read it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.engine.native import PANEL, Format, lib, padded, pointer

# A per-channel row sums in int32.
MAX_PER_CHANNEL_COLUMNS = (1 << 31) // (127 * 127)


@dataclass(eq=False)
class Matrix:
    rows: int
    columns: int
    format: Format
    stack: int = 1  # matrices of this shape, one after another: one for each expert
    panels: NDArray[np.uint8] | None = None
    row_scales: NDArray[np.float32] | None = None  # if Q8_0 is requantized per channel

    @property
    def panel_bytes(self) -> int:
        if self.row_scales is not None:
            return self.columns * PANEL
        return self.columns // self.format.columns * self.format.packed_bytes

    @property
    def size(self) -> int:
        return self.stack * padded(self.rows) // PANEL * self.panel_bytes

    def pack(self, stored: NDArray[np.uint8], first_row: int = 0, expert: int = 0) -> bool:
        """Packs some rows, given as GGUF stores them. False if any weight is not finite."""
        row_bytes = self.columns // self.format.columns * self.format.stored_bytes
        assert self.panels is not None and len(self.panels) == self.size
        assert stored.shape[1] == row_bytes and first_row + len(stored) <= self.rows
        assert first_row % PANEL == 0 and 0 <= expert < self.stack
        first_row += expert * padded(self.rows)
        panels = pointer(self.panels[first_row // PANEL * self.panel_bytes :], "uint8_t")
        rows = pointer(stored, "uint8_t"), len(stored), self.columns
        if self.row_scales is None:
            return bool(lib.jm_pack(self.format.index, *rows, panels))
        scales = self.row_scales[first_row : first_row + len(stored)]
        lib.jm_pack_per_channel(*rows, panels, pointer(scales, "float"))
        return bool(np.isfinite(scales).all())
