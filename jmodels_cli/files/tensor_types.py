"""GGUF's tensor types: those of the gguf package, and the few that it cannot read."""

from enum import IntEnum

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class BonsaiType(IntEnum):
    """native/formats/q2_0.h describes them. The last two are only in PrismML's llama.cpp."""

    Q2_0 = 42
    PQ2_0 = 142
    PTQ1_0 = 143


TensorType = GGMLQuantizationType | BonsaiType

TYPES: dict[str, TensorType] = {**GGMLQuantizationType.__members__, **BonsaiType.__members__}
TYPES_BY_CODE = {int(kind): kind for kind in TYPES.values()}
# Each has the weights in a stored block, and its bytes.
BLOCKS: dict[int, tuple[int, int]] = {
    **{int(kind): block for kind, block in GGML_QUANT_SIZES.items()},
    BonsaiType.Q2_0: (64, 18),
    BonsaiType.PQ2_0: (128, 34),
    BonsaiType.PTQ1_0: (128, 28),
}


def row_bytes(kind: TensorType, columns: int) -> int:
    weights, size = BLOCKS[kind]
    if columns % weights:
        raise ValueError(f"a row of {columns} weights is not whole blocks of {kind.name}")
    return columns // weights * size


def dequantize(rows: Bytes, kind: TensorType) -> NDArray[np.float32]:
    """Raises NotImplementedError for a type that holds no weights."""
    if not isinstance(kind, BonsaiType) and kind != GGMLQuantizationType.Q1_0:
        return quants.dequantize(rows, kind)
    blocks = rows.reshape(-1, BLOCKS[kind][1])
    if kind == BonsaiType.PTQ1_0:
        scales = blocks[:, 26:]
        runs = (blocks[:, :16], 5), (blocks[:, 16:24], 5), (blocks[:, 24:26], 4)
        steps = np.hstack([_ternary_digits(*run) for run in runs]).astype(np.float32) - 1
    elif kind == GGMLQuantizationType.Q1_0:
        scales = blocks[:, :2]
        steps = 2 * np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) - 1
    else:
        scales = blocks[:, :2]
        codes = blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
        steps = codes.reshape(len(blocks), -1).astype(np.float32) - 1
    weights: NDArray[np.float32] = steps * scales.view("<f2").astype(np.float32)
    return weights.reshape(len(rows), -1)


def _ternary_digits(fractions: Bytes, count: int) -> NDArray[np.uint16]:
    """Returns the first digit of each byte, then the second of each, and so on."""
    shifted = np.hstack([fractions * np.uint8(3**digit) for digit in range(count)])
    return (shifted.astype(np.uint16) * 3 >> 8).astype(np.uint16)
