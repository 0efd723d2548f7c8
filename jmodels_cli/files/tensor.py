"""A tensor as it lies in a GGUF file."""

import mmap
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from jmodels_cli.errors import JModelsError
from jmodels_cli.system.files import drop_pages


@dataclass(frozen=True)
class Tensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first, so a matrix is (rows, columns)
    rows: NDArray[np.uint8]  # the stored bytes of each row
    mapping: mmap.mmap
    offset: int

    def dequantize(self, rows: slice | NDArray[np.intp] = slice(None)) -> NDArray[np.float32]:
        try:
            # A damaged scale gives NaN, which the caller reports.
            with np.errstate(all="ignore"):
                return dequantize(self.rows[rows], self.type)
        except NotImplementedError:
            raise JModelsError(
                f"tensor {self.name!r} has type {self.type.name}, which jmodels cannot run; "
                "use another quantization of this model"
            ) from None

    def release(self, first: int, end: int) -> None:
        """Drops rows from this process's memory. Reading them again still works."""
        drop_pages(
            self.mapping, self.offset + first * self.rows.shape[1], self.rows[first:end].nbytes
        )
