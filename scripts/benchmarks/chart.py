"""Draws the comparison with the peers."""

import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from peers import IK, LLAMA_CPP, OURS, Contest, lead

COLOURS = {OURS: "#1f6feb", IK: "#6e7781", LLAMA_CPP: "#c3cad1"}
BAR_HEIGHT = 0.27


def write(contests: list[Contest], out: Path) -> None:
    prefills = contests[::2]
    decodes = contests[1::2]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jmodels"})
    size = 10, 1 + 0.6 * len(decodes)
    figure, (left, right) = plt.subplots(1, 2, sharey=True, figsize=size, layout="constrained")
    _draw(left, "Prefill", prefills)
    _draw(right, "Decode", decodes)
    pairs = zip(prefills, decodes, strict=True)
    names = [f"{prefill['file']}\n{prefill['test']}, {decode['test']}" for prefill, decode in pairs]
    left.set_yticks(range(len(names)), names, size=9)
    left.invert_yaxis()
    legend = left.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(out, metadata={"Date": None})


def _draw(axes: Any, title: str, contests: list[Contest]) -> None:
    """Each bar's length is relative to the best peer, and its label is tokens/s."""
    for place, contest in enumerate(contests):
        leads = {engine: lead(contest, engine) for engine in contest["rates"]}
        least = min(leads[engine] for engine in leads if engine != OURS)
        for engine, rates in contest["rates"].items():
            y = place + (list(COLOURS).index(engine) - 1) * BAR_HEIGHT
            label = None if place else engine
            bar = axes.barh(
                y, least / leads[engine], BAR_HEIGHT, color=COLOURS[engine], label=label
            )
            axes.bar_label(bar, [f"{statistics.median(rates):.1f}"], padding=3, size=8)
    axes.set_title(title)
    axes.set_xlabel("speed relative to the best peer (labels: tokens/s)")
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
