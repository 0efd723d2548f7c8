"""Quantizes to Q4_K, Q5_K and Q6_K, which the gguf package only reads.

Each block tries several grids, and keeps the one whose least-squares scale leaves the smallest
weighted error. The weights and the range of grids are llama.cpp's, so the quality is too. Arrays
hold a block in each column: NumPy adds rows in order, so every machine writes the same file.
"""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[Any]  # These hold uint8, but NumPy's stubs lose that in arithmetic.

SUPERBLOCK = 256
PIECE_VALUES = 1 << 16  # The search over so many stays in the second-level cache.


def quantize(values: Floats, kind: GGMLQuantizationType) -> Bytes:
    encode = {"Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k}[kind.name]
    superblocks, step = values.reshape(-1, SUPERBLOCK), PIECE_VALUES // SUPERBLOCK
    with np.errstate(all="ignore"):  # A grid that does not fit gives NaN, and is never the best.
        pieces = [encode(superblocks[at : at + step]) for at in range(0, len(superblocks), step)]
    return np.concatenate(pieces).reshape(len(values), -1)


def _q4_k(superblocks: Floats) -> Bytes:
    header, codes = _with_minimums(superblocks, 15, range(-10, 11))
    return np.hstack([header, _interleave(codes, 4, 32)])


def _q5_k(superblocks: Floats) -> Bytes:
    header, codes = _with_minimums(superblocks, 31, range(-5, 11))
    return np.hstack([header, _interleave(codes >> 4, 1, 32), _interleave(codes & 15, 4, 32)])


def _q6_k(superblocks: Floats) -> Bytes:
    blocks = superblocks.reshape(-1, 16)
    scales = _fit_centred(np.ascontiguousarray(blocks.T)).reshape(-1, 16)
    unit = _extreme(scales.T)[:, None] / np.float32(-128)
    steps = _rounded(scales, unit, -128, 127)
    stored_unit = unit.astype("<f2")
    signed = _rounded(blocks, (stored_unit * steps).reshape(-1, 1), -32, 31)
    codes = (signed + 32).astype(np.uint8).reshape(-1, SUPERBLOCK)
    fields = _interleave(codes & 15, 4, 64), _interleave(codes >> 4, 2, 32)
    return np.hstack([*fields, steps.astype(np.int8).view(np.uint8), stored_unit.view(np.uint8)])


def _with_minimums(superblocks: Floats, top: int, stretches: range) -> tuple[Bytes, Bytes]:
    """Returns the 16 bytes of scales that Q4_K and Q5_K share, and a code for each value."""
    blocks = superblocks.reshape(-1, 32)
    scales, minimums = _fit_line(np.ascontiguousarray(blocks.T), top, stretches)
    # The axes are superblock, scale or depth, and block. Each is six bits times a float16 unit.
    pairs = np.stack([scales.reshape(-1, 8), -minimums.reshape(-1, 8)], axis=1)
    units = pairs.max(axis=2, keepdims=True) / np.float32(63)
    steps, stored_units = _rounded(pairs, units, 0, 63), units.astype("<f2")
    scale, depth = (stored_units * steps).swapaxes(0, 1).reshape(2, -1, 1)
    codes = _rounded(blocks + depth, scale, 0, top).astype(np.uint8).reshape(-1, SUPERBLOCK)

    front, back = np.split(steps.astype(np.uint8), 2, axis=2)
    sixes = (front | back >> 4 << 6).reshape(-1, 8)
    nibbles = _interleave((back & 15).reshape(-1, 8), 4, 4)
    return np.hstack([stored_units.reshape(-1, 2).view(np.uint8), sixes, nibbles]), codes


def _fit_line(x: Floats, top: int, stretches: range) -> tuple[Floats, Floats]:
    """Fits x = scale * code + minimum, for codes from 0 to `top` and a minimum of at most 0."""
    weights = np.sqrt((x * x).sum(axis=0) / np.float32(len(x))) + np.abs(x)
    w, wx = weights.sum(axis=0), (weights * x).sum(axis=0)
    highest, minimum = x.max(axis=0), np.minimum(x.min(axis=0), 0)
    scale = (highest - minimum) / np.float32(top)
    best = np.full_like(scale, -np.inf)
    for stretch in stretches:
        codes = (x - minimum) * (np.float32(top + stretch / 10) / (highest - minimum))
        weighted = weights * np.rint(codes, out=codes).clip(0, top, out=codes)
        wq, wqq, wqx = (terms.sum(axis=0) for terms in (weighted, weighted * codes, weighted * x))
        offset = np.minimum((wqq * wx - wq * wqx) / (w * wqq - wq * wq), 0)
        slope = (wqx - offset * wq) / wqq
        explained = slope * wqx + offset * wx  # The error is a constant less this.
        better = explained > best
        best, scale, minimum = np.where(better, [explained, slope, offset], [best, scale, minimum])
    return scale, minimum


def _fit_centred(x: Floats) -> Floats:
    """Fits x = scale * code, for codes from -32 to 31. The largest magnitude goes towards -32."""
    extreme = _extreme(x)
    ratios = x / extreme  # The squares of tiny weights would vanish.
    weights = ratios * ratios
    best, scale = np.zeros((2, x.shape[1]), np.float32)
    for stretch in range(-9, 10):
        codes = ratios * np.float32(-32 - stretch / 10)
        weighted = weights * np.rint(codes, out=codes).clip(-32, 31, out=codes)
        wqq, wqx = (weighted * codes).sum(axis=0), (weighted * ratios).sum(axis=0)
        slope = wqx / wqq
        best, scale = np.where(slope * wqx > best, [slope * wqx, slope * extreme], [best, scale])
    return np.asarray(scale)


def _extreme(x: Floats) -> Floats:
    """Returns the value of the largest magnitude in each column."""
    highest, lowest = x.max(axis=0), x.min(axis=0)
    return np.asarray(np.where(highest > -lowest, highest, lowest))


def _rounded(values: Floats, unit: Floats, lowest: int, highest: int) -> Floats:
    return np.asarray(np.nan_to_num(np.rint(values / unit)).clip(lowest, highest))


def _interleave(codes: Bytes, bits: int, run: int) -> Bytes:
    """Packs codes so that consecutive runs of them share `run` bytes, from the lowest bits up."""
    fields = codes.reshape(len(codes), -1, 8 // bits, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(np.bitwise_or.reduce(fields << shifts, axis=2)).reshape(len(codes), -1)
