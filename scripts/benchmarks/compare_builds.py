"""Compares two jmodels executables on one `bench` command, and prints a Markdown table.

The two take turns, and swap places each round, so that a noisy machine treats them alike. Every row
gets the same number of rounds. A row's ratio is the median over the rounds of NEW / OLD.

\b
Example:
  python scripts/benchmarks/compare_builds.py old/bin/jmodels jmodels -- model.gguf -p 512 -n 0
"""

import json
import shlex
import statistics
import subprocess
from collections import defaultdict

import click

Row = tuple[str, str, float]  # It has the test, the instruction set, and tokens/s.


def run_bench(executable: str, arguments: tuple[str, ...]) -> list[Row]:
    command = [*shlex.split(executable), "bench", *arguments, "-o", "json"]
    try:
        rows = json.loads(subprocess.check_output(command))
    except (OSError, subprocess.CalledProcessError) as error:
        raise click.ClickException(str(error)) from None
    return [
        (f"{row['test']}, {row['n_threads']} threads", row["isa"], row["avg_ts"]) for row in rows
    ]


@click.command(help=__doc__)
@click.argument("old")
@click.argument("new")
@click.argument("arguments", nargs=-1, required=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(old: str, new: str, arguments: tuple[str, ...], rounds: int) -> None:
    pairs: defaultdict[tuple[str, str, str], list[tuple[float, float]]] = defaultdict(list)
    for index in range(rounds):
        if index % 2:
            after = run_bench(new, arguments)
            before = run_bench(old, arguments)
        else:
            before = run_bench(old, arguments)
            after = run_bench(new, arguments)
        for (test, old_isa, old_rate), (_, new_isa, new_rate) in zip(before, after, strict=True):
            pairs[test, old_isa, new_isa].append((old_rate, new_rate))

    click.echo("| Test | Old ISA | New ISA | Old t/s | New t/s | Ratio | Lowest | Highest |")
    click.echo("|---|---|---|--:|--:|--:|--:|--:|")
    for names, rates in pairs.items():
        ratios = [after / before for before, after in rates]
        medians = [f"{statistics.median(side):.1f}" for side in zip(*rates, strict=True)]
        spread = [f"{pick(ratios):.2f}" for pick in (statistics.median, min, max)]
        click.echo(f"| {' | '.join([*names, *medians, *spread])} |")


if __name__ == "__main__":
    main()
