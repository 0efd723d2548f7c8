import csv
import json
import sys
from collections.abc import Callable, Iterable
from itertools import product
from typing import TYPE_CHECKING, Any

import click

from jmodels_cli.commands.helpers.options import (
    CommaList,
    Command,
    compute_options,
    load_options,
    model_argument,
)
from jmodels_cli.errors import mebibytes, one_line

if TYPE_CHECKING:
    from jmodels_cli.generation.load_options import LoadOptions

Row = dict[str, Any]
LISTED = "isa", "threads", "batch_size", "policy", "kv_type"
WIDTHS = {
    "model": 6,
    "size": 11,
    "params": 9,
    "isa": 11,
    "policy": 11,
    "kv": 3,
    "threads": 7,
    "batch": 5,
    "test": 14,
    "t/s": 16,
    "GB/s": 5,
    "of read": 7,
    "ratio": 5,
}


def _counts(*names: str, default: int, help: str, least: int = 0) -> Callable[[Command], Command]:
    kind = CommaList(click.IntRange(least))
    return click.option(
        *names, type=kind, metavar="N,...", default=str(default), show_default=True, help=help
    )


@click.command()
@model_argument()
@model_argument("others", metavar="[MODEL]...", nargs=-1)
@_counts("-p", "--n-prompt", default=512, help="Time a prompt of N tokens. 0 skips this test.")
@_counts("-n", "--n-gen", default=128, help="Time decoding N tokens. 0 skips this test.")
@_counts("-d", "--n-depth", default=0, help="Put N tokens in the context before each test.")
@_counts("--parallel", default=1, least=1, help="Decode N sequences together.")
@click.option(
    "-r",
    "--repetitions",
    type=click.IntRange(1, 10000),
    metavar="N",
    default=5,
    show_default=True,
    help="Time each test this many times.",
)
@click.option(
    "-o",
    "--output",
    type=click.Choice(["md", "json", "csv"]),
    default="md",
    show_default=True,
    help="Print a Markdown table, JSON or CSV.",
)
@click.option("--profile", is_flag=True, help="Add the time of each operation.")
@compute_options(lists=True)
def bench(
    model: str,
    others: tuple[str, ...],
    n_prompt: list[int],
    n_gen: list[int],
    n_depth: list[int],
    parallel: list[int],
    repetitions: int,
    output: str,
    profile: bool,
    **compute: Any,
) -> None:
    """Measure tokens/s, with llama-bench's tests.

    Decode rows also give GB/s, and its share of this machine's plain read rate. With lists for
    --threads, --batch-size, --isa, --policy or --kv-type, each row has its ratio to the test's
    first row for that model. Several models run one after the other.

    \b
    Examples:
      jmodels bench model.gguf -t 1,2
      jmodels bench model-Q4_K_M.gguf model-Q8_0.gguf
      jmodels bench model.gguf --isa scalar,auto -p 64 -n 16
    """
    from jmodels_cli.measure import bench as measure

    tests = []
    for depth in n_depth:
        tests += [measure.Test(count, 0, depth) for count in n_prompt if count]
        tests += [
            measure.Test(0, count, depth, width) for count in n_gen if count for width in parallel
        ]
    if not tests:
        raise click.UsageError("-p and -n are both 0, which leaves nothing to measure")

    def combinations(*names: str) -> list["LoadOptions"]:
        """Returns options for each combination of the values that these options list."""
        first = {name: (compute[name] or [None])[0] for name in LISTED}
        return [
            load_options(compute | first | dict(zip(names, values, strict=True)))
            for values in product(*(compute[name] or [None] for name in names))
        ]

    variants = [options.settings() for options in combinations("isa", "threads", "batch_size")]
    choices = combinations("policy", "kv_type")
    files = [choices[0].open(name) for name in (model, *others)]
    for file in files:
        choices[0].adapter(file)  # One that does not fit is refused before any row is measured.
    names = list(map(measure.names_of, (model, *others), files))
    rows = (
        row | named
        for file, named in zip(files, names, strict=True)
        for row in measure.bench(file, tests, choices, variants, repetitions, profile)
    )
    if output == "json":
        click.echo(json.dumps(list(rows), indent=2))
    elif output == "csv":
        _print_csv(list(rows))
    else:
        optional = {"ratio": len(choices) * len(variants) > 1, "kv": compute["kv_type"] != ["f16"]}
        widths = WIDTHS | {"model": max(WIDTHS["model"], *(len(_label(n)) for n in names))}
        _print_markdown(rows, {k: width for k, width in widths.items() if optional.get(k, True)})


def _print_csv(rows: list[Row]) -> None:
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
        )


def _print_markdown(rows: Iterable[Row], widths: dict[str, int]) -> None:
    def line(cells: Iterable[object]) -> None:
        by_name = dict(zip(WIDTHS, cells, strict=True))
        click.echo("| " + " | ".join(f"{by_name[c]:>{widths[c]}}" for c in widths) + " |")

    done: list[Row] = []
    for row in rows:
        if not done:
            line(WIDTHS)
            line("-" * (widths.get(name, 1) - 1) + ":" for name in WIDTHS)
        line(_cells(row))
        done.append(row)
    for row in done:
        if profile := row.get("profile_ms"):
            variant = "{test}, {isa}, {policy}, {kv_type}, {n_threads} threads".format_map(row)
            click.echo(f"\n{_label(row)}, {variant}\n")
            click.echo("| operation    | ms/token |  share |\n| ------------ | -------: | -----: |")
            for name, milliseconds in profile.items():
                share = milliseconds / sum(profile.values())
                click.echo(f"| {name:12} | {milliseconds:8.3f} | {share:6.1%} |")


def _label(row: Row) -> str:
    name = row["model_name"]
    quantization = row["model_quantization"]
    return one_line(name if quantization in name.upper() else f"{name} {quantization}")


def _cells(row: Row) -> list[object]:
    return [
        _label(row),
        mebibytes(row["model_size"]),
        f"{row['model_n_params'] / 1e6:.1f} M",
        *(row[key] for key in ("isa", "policy", "kv_type", "n_threads", "n_batch", "test")),
        f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
        f"{row['gb_per_s']:.1f}" if row["n_gen"] else "",
        f"{row['read_share']:.0%}" if row["n_gen"] else "",
        f"{row['ratio']:.2f}",
    ]
