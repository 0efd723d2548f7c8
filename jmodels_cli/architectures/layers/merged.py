"""Projections that a file may keep as tensors of their own, or as rows of one merged tensor.

Converters differ in which they merge, and so may a model and its adapter. An architecture asks for
each by its own name, and the bits are the same either way.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from jmodels_cli.engine.weights import Rows

# A merged tensor has the rows of its parts in this order.
MERGED_NAMES = {
    ("attn_q", "attn_k", "attn_v"): "attn_qkv",
    ("attn_qkv", "attn_gate"): "attn_qkv_gate",
    ("ssm_beta", "ssm_alpha"): "ssm_beta_alpha",
    ("ffn_gate", "ffn_up"): "ffn_up",
    ("ffn_gate_shexp", "ffn_up_shexp"): "ffn_gate_up_shexp",
    ("ffn_gate_exps", "ffn_up_exps"): "ffn_gate_up_exps",
}


@dataclass(frozen=True)
class Source:
    """Some rows of a tensor, or all of them."""

    name: str
    rows: int  # The whole tensor has this many.
    picked: Rows | None = None

    def narrowed(self, part: Rows | None) -> "Source":
        """`part` counts within the rows that are picked."""
        if part is None:
            return self
        if self.picked is None:
            return replace(self, picked=part)
        return replace(self, picked=np.asarray(self.picked)[np.asarray(part)])


def in_turn(sizes: Mapping[str, int]) -> dict[str, Source]:
    """Finds each part in the merged tensor that has one after another."""
    name = MERGED_NAMES[tuple(sizes)]
    total = sum(sizes.values())
    spans = pairwise([0, *accumulate(sizes.values())])
    return {
        part: Source(name, total, range(*span)) for part, span in zip(sizes, spans, strict=True)
    }


def by_group(name: str, groups: int, sizes: Mapping[str, list[int]]) -> dict[str, Source]:
    """Finds each part in a tensor whose rows are equal groups. A part has some runs of every group,
    and takes its first run from each group, then its second, and so on."""
    runs = [size for part in sizes.values() for size in part]
    rows = np.arange(groups * sum(runs)).reshape(groups, -1)
    pieces = iter(np.split(rows, list(accumulate(runs[:-1])), axis=1))
    return {
        part: Source(name, rows.size, np.concatenate([next(pieces).ravel() for _ in its_runs]))
        for part, its_runs in sizes.items()
    }
