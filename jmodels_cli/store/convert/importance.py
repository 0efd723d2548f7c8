"""What a matrix's inputs are like, and from that, the guide by which its weights are rounded."""

import math
import struct
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.architectures.layers.merged import MERGED_NAMES
from jmodels_cli.engine.native import CHUNK, DefaultFloatMode, Floats, round_up
from jmodels_cli.engine.quantizers import Guide, factor_moments
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import MAX_ENTRIES, GGUFFile
from jmodels_cli.system.files import check_regular

# This share of the mean square is added to each column's, since no text shows all that matters.
# Feedback trusts far more numbers from the same text, and needs more.
DAMPING = 0.01
FEEDBACK_DAMPING = 0.1
MAX_DAT_BYTES = 1 << 31


@dataclass(frozen=True, eq=False)
class Moments:
    """Sums over a matrix's inputs. Their scale does not matter."""

    columns: int
    squares: Floats  # It has a row for each expert, which may go on past the columns.
    products: Floats | None = None  # jm_moments describes them.
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _guides: list[Guide] = field(default_factory=list)

    def guide(self, expert: int) -> Guide:
        """One with feedback is made once, since that takes longer than rounding a piece."""
        squares = self.squares[expert].ravel()[: self.columns].astype(np.float64)
        with DefaultFloatMode():
            mean = math.fsum(squares.tolist()) / self.columns
            if not 0 < mean < math.inf:  # No token chose this expert.
                return Guide(np.ones(round_up(self.columns, CHUNK), np.float32))
            damping = DAMPING if self.products is None else FEEDBACK_DAMPING
            importance = np.pad(squares / mean, (0, -self.columns % CHUNK)) + damping
            if self.products is None:
                return Guide(importance.astype(np.float32))
            with self._lock:
                if not self._guides:
                    self._guides.append(_with_feedback(importance, self.products, mean))
                return self._guides[0]


# It has the moments for each tensor, or measures them on a Q8_0 version of the model.
MomentSource = Mapping[str, Moments] | Callable[[GGUFFile], Mapping[str, Moments]]


def _with_feedback(importance: NDArray[np.float64], products: Floats, mean: float) -> Guide:
    """The columns that matter most are rounded first, while the others can still make up for it."""
    chunks = importance.reshape(-1, CHUNK)
    orders = np.argsort(-chunks, kind="stable").astype(np.int32)
    feedback = np.empty_like(products)
    for chunk, order in enumerate(orders):
        lower = np.tril(products[chunk], -1).astype(np.float64) / mean
        moments = (lower + lower.T + np.diag(chunks[chunk]))[order][:, order].copy()
        factor_moments(moments)
        feedback[chunk] = moments
    return Guide(importance.astype(np.float32), orders, feedback)


def moments_for(name: str, shape: tuple[int, ...], known: Mapping[str, Moments]) -> Moments | None:
    """A matrix that is merged in one file and split in the other has the same inputs in both."""
    *layer, role, suffix = name.split(".") if "." in name else ("", name)
    groups = [(*parts, merged) for parts, merged in MERGED_NAMES.items()]
    roles = role, *(other for group in groups if role in group for other in group)
    names = (".".join([*layer, each, suffix]) for each in roles)
    moments = next((known[each] for each in names if each in known), None)
    if not moments:
        return None
    stack = math.prod(shape[:-2])
    columns = shape[-1]
    if (len(moments.squares), moments.columns) == (1, stack * columns):  # A .dat has no shapes.
        return Moments(columns, moments.squares.reshape(stack, -1)) if stack > 1 else moments
    if (len(moments.squares), moments.columns) != (stack, columns):
        raise JModelsError(
            f"the importance matrix is for another model: it has {moments.squares.size} values "
            f"for {name}, and this model needs {stack * columns}"
        )
    return moments


def read_imatrix(path: Path) -> dict[str, Moments]:
    """Reads a file from llama-imatrix: GGUF, or the older .dat."""
    try:
        check_regular(path)
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        sums = _gguf_sums(path) if is_gguf else _dat_sums(path)
    except OSError as error:
        raise JModelsError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, struct.error):
        sums = {}
    if not sums:
        raise JModelsError(f"{path} is not an importance matrix, or is cut off")
    for name, squares in sums.items():
        if not (np.isfinite(squares) & (squares >= 0)).all():
            raise JModelsError(
                f"{path} is damaged: its values for {name!r} are not sums of squares"
            )
    return {name: Moments(squares.shape[1], squares) for name, squares in sums.items()}


def _gguf_sums(path: Path) -> dict[str, NDArray[Any]]:
    tensors = GGUFFile(path).tensors.values()
    suffix = ".in_sum2"
    return {t.name.removesuffix(suffix): t.dequantize() for t in tensors if t.name.endswith(suffix)}


def _dat_sums(path: Path) -> dict[str, NDArray[Any]]:
    """After a count, each entry has its name, its number of calls, and its floats."""
    size = path.stat().st_size
    sums = {}
    with path.open("rb") as file:

        def count(most: int) -> int:
            [value] = struct.unpack("<i", file.read(4))
            if not 0 < value <= most:
                raise ValueError
            return int(value)

        for _ in range(count(MAX_ENTRIES)):
            name = file.read(count(min(size, 4096))).decode()
            file.read(4)
            values = count(min(size - file.tell() - 4, MAX_DAT_BYTES) // 4)
            sums[name] = np.frombuffer(file.read(4 * values), "<f4").reshape(1, values)
    return sums
