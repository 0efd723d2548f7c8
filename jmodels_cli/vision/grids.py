"""The grid of tokens that a picture is given, and learned positions stretched to such a grid.

All of it is IEEE 754's basic operations in a fixed order, so it is the same on every machine.
"""

import math
from collections.abc import Callable

import numpy as np

from jmodels_cli.engine.native import Floats
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.pictures import Size

# From an index, the old length and the new one, to the old entries that it blends, with weights.
Taps = Callable[[int, int, int], list[tuple[int, float]]]


def nearest_grid(size: Size, unit: int, least_pixels: float, most_pixels: float) -> Size:
    """Returns the columns and rows that keep a picture's size as nearly as its area may."""
    width, height = size
    least_pixels = min(least_pixels, most_pixels)
    columns, rows = (max(1, round(side / unit)) for side in size)
    if columns * rows * unit**2 > most_pixels:
        shrinking = math.sqrt(width * height / most_pixels)
        columns, rows = (math.floor(side / shrinking / unit) for side in size)
    elif columns * rows * unit**2 < least_pixels:
        growth = math.sqrt(least_pixels / (width * height))
        columns, rows = (math.ceil(side * growth / unit) for side in size)
    return within(columns, rows, int(most_pixels // unit**2))


def within(columns: int, rows: int, most: int) -> Size:
    """Gives a sliver one token across, and then shortens the longer side until the grid fits."""
    most = max(1, most)
    columns = min(max(1, columns), most)
    rows = min(max(1, rows), most)
    while columns * rows > most:
        if columns > rows:
            columns -= 1
        else:
            rows -= 1
    return columns, rows


def check_least(least: int, most_tokens: int | None) -> None:
    if most_tokens is not None and most_tokens < least:
        raise JModelsError(
            f"this model takes at least {least} tokens for a picture, so image_tokens cannot be "
            f"{most_tokens}"
        )


def square(table: Floats) -> Floats:
    side = math.isqrt(len(table))
    if side * side != len(table):
        raise JModelsError(f"the projector has {len(table)} positions, which make no square")
    return table.reshape(side, side, -1)


def stretched(grid: Floats, rows: int, columns: int, taps: Taps) -> Floats:
    narrow = _resampled(grid.swapaxes(0, 1), columns, taps)
    return _resampled(narrow.swapaxes(0, 1), rows, taps)


def _resampled(lines: Floats, length: int, taps: Taps) -> Floats:
    result = np.zeros((length, *lines.shape[1:]), np.float32)
    for index, line in enumerate(result):
        for source, weight in taps(index, len(lines), length):
            line += lines[source] * np.float32(weight)
    return result


def aligned_corners(index: int, old: int, new: int) -> list[tuple[int, float]]:
    place = index * (old - 1) / max(1, new - 1)
    below = int(place)
    return [(below, 1 - (place - below)), (min(below + 1, old - 1), place - below)]


def antialiased(index: int, old: int, new: int) -> list[tuple[int, float]]:
    """A triangle that widens as the grid shrinks."""
    centre = (index + 0.5) * old / new
    radius = max(1, old / new)
    reach = range(max(0, int(centre - radius + 0.5)), min(old, int(centre + radius + 0.5)))
    weights = [max(0, 1 - abs(source + 0.5 - centre) / radius) for source in reach]
    total = math.fsum(weights)
    return [(source, weight / total) for source, weight in zip(reach, weights, strict=True)]
