"""Compares calibrated quantizations with llama.cpp's, in quality, size and time.

Both sides calibrate on the start of TEXT, and are scored on its end by their KL divergence from
the F16 file. They take turns. Run nothing else meanwhile.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

JMODELS = sys.executable, "-m", "jmodels_cli"


def timed(*commands: list[object]) -> float:
    start = time.perf_counter()
    for command in commands:
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - start


def divergence(file: Path, source: Path, text: Path) -> float:
    options = "-f", str(text), "--against", str(source), "--policy", "precise", "--json"
    report = subprocess.check_output([*JMODELS, "perplexity", str(file), *options])
    return float(json.loads(report)["kl_divergence"])


def compare(source: Path, kind: str, folder: Path, rounds: int) -> list[str]:
    sample = folder / "sample"
    imatrix = folder / "imatrix.gguf"
    files = [folder / f"{name}.gguf" for name in ("theirs", "weighed", "calibrated")]
    convert: list[object] = [*JMODELS, "convert", source, "--type", kind, "--force"]
    measure: list[object] = ["llama-imatrix", "-m", source, "-f", sample, "-o", imatrix, "--no-ppl"]
    quantize: list[object] = ["llama-quantize", "--imatrix", imatrix, source, files[0], kind]
    times = [
        (timed(measure, quantize), timed([*convert, files[2], "--calibrate", sample]))
        for _ in range(rounds)
    ]
    timed([*convert, files[1], "--imatrix", imatrix])
    theirs, *ours = (divergence(file, source, folder / "held") for file in files)
    return [
        f"{theirs:.4f}",
        *(f"{each:.4f} ({each / theirs:.2f})" for each in ours),
        f"{files[2].stat().st_size / files[0].stat().st_size:.3f}",
        *(f"{statistics.median(side):.1f} s" for side in zip(*times, strict=True)),
        f"{statistics.median(b / a for a, b in times):.2f}",
    ]


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.argument("sources", metavar="F16_FILE...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--types", default="Q4_0,Q4_K_M", show_default=True)
@click.option("--characters", default=40_000, show_default=True, help="In each of the two parts.")
@click.option("--rounds", default=3, show_default=True)
def main(text: Path, sources: list[Path], types: str, characters: int, rounds: int) -> None:
    whole = text.read_text("utf-8")
    if len(whole) < 2 * characters:
        raise click.UsageError("the text is too short for two parts that do not overlap")
    click.echo(
        "| Model | Type | llama.cpp | `--imatrix` | `--calibrate` | Size | Theirs | Ours | Ratio |"
    )
    click.echo("|---|---" + "|--:" * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "sample").write_text(whole[:characters], "utf-8")
        (folder / "held").write_text(whole[-characters:], "utf-8")
        for source in sources:
            for kind in types.split(","):
                cells = source.stem, kind, *compare(source, kind, folder, rounds)
                click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
