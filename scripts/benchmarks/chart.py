"""Draws the README's chart from the samples that `compare.py --save` kept. It needs matplotlib."""

import json
import statistics
from pathlib import Path
from typing import Any

import click
import matplotlib.pyplot as plt

COLOURS = {"jmodels": "#1f6feb", "ik_llama.cpp": "#6e7781", "llama.cpp": "#c3cad1"}
BAR_HEIGHT = 0.27


def draw(axes: Any, title: str, results: list[dict[str, Any]]) -> None:
    """Each bar's length is relative to the best peer, and its label is tokens/s."""
    for place, result in enumerate(results):
        bars = {"jmodels": ("jmodels", 1.0)}
        for engine, peer in result["peers"].items():
            bars[engine] = f"{engine} {peer['variant']}", peer["ratio"]
        for engine, (key, ratio) in bars.items():
            y = place + (list(COLOURS).index(engine) - 1) * BAR_HEIGHT
            bar = axes.barh(
                y,
                result["ratio"] / ratio,
                BAR_HEIGHT,
                color=COLOURS[engine],
                label=None if place else engine,
            )
            axes.bar_label(
                bar, [f"{statistics.median(result['samples'][key]):.1f}"], padding=3, size=8
            )
    axes.set_title(title)
    axes.set_xlabel("speed relative to the best peer (labels: tokens/s)")
    axes.axvline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)


@click.command(help=__doc__)
@click.argument("samples", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
def main(samples: Path, out: Path) -> None:
    results = json.loads(samples.read_text())
    prefills, decodes = results[::2], results[1::2]
    plt.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = plt.subplots(
        1, 2, sharey=True, figsize=(10, 1 + 0.6 * len(decodes)), layout="constrained"
    )
    draw(left, "Prefill", prefills)
    draw(right, "Decode", decodes)
    names = [
        f"{p['file']}\n{p['test']}, {d['test']}" for p, d in zip(prefills, decodes, strict=True)
    ]
    left.set_yticks(range(len(names)), names, size=9)
    left.invert_yaxis()
    figure.legend(
        *left.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main()
