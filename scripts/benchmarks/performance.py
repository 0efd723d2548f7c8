"""Measures every figure of docs/performance.md, and writes its tables, its chart and the README's.

FOLDER keeps the models, which are made as they are needed, and each finished table. So a run that
was stopped goes on from there, unless the code or the CPU has changed. TEXT is English prose, such
as WikiText-2. It needs llama-quantize on the PATH, and matplotlib, onnxruntime, transformers and
sentence-transformers. It takes about an hour. Run nothing else meanwhile.
"""

import json
import re
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

import chart
import embeddings
import peers
import pictures
import prompt_cache
import speculation
import start_up
import throughput
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.system.resources import cpu_name
from measuring import Setup

PROJECT = Path(__file__).resolve().parents[2]
MEASURED_CODE = "jmodels_cli", "native", "kernels.c", "setup.py"
TABLES = {
    "speculation": speculation.table,
    "prompt cache": prompt_cache.table,
    "throughput": throughput.table,
    "start-up": start_up.table,
    "embeddings": embeddings.table,
}


def git(*arguments: str) -> str:
    command = ["git", *arguments, "--", *MEASURED_CODE]
    return subprocess.check_output(command, cwd=PROJECT, text=True).strip()


def fill(page: Path, blocks: dict[str, str]) -> None:
    """Replaces what stands between <!-- NAME --> and the next <!-- end -->."""

    def filled(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{blocks[match[1]]}<!-- end -->"

    text = re.sub(
        r"<!-- ([\w -]+) -->\n.*?<!-- end -->", filled, page.read_text("utf-8"), flags=re.S
    )
    page.write_text(text, "utf-8")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.option("--ik-bench", required=True, help="ik_llama.cpp's llama-bench, compiled here.")
@click.option("--llama-cpp-python", required=True, help="A Python that has it, and Pillow.")
def main(folder: Path, text: Path, ik_bench: str, llama_cpp_python: str) -> None:
    if git("status", "--porcelain"):
        raise click.ClickException("commit the package's changes first; the page names its commit")
    commit = git("log", "-1", "--format=%h")
    machine = f"Measured at `{commit}`, on two cores of an {cpu_name()} with `{[*KERNELS][-1]}`.\n"
    setup = Setup(folder, text, ik_bench, llama_cpp_python)
    saved = folder / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if results.get("machine") != machine:
        results = {"machine": machine}

    def measured(name: str, measure: Callable[[Setup], Any]) -> Any:
        if name not in results:
            results[name] = measure(setup)
            saved.write_text(json.dumps(results, indent=1))
            click.echo(f"measured {name}", err=True)
        return results[name]

    contests = [test for case in peers.CASES for test in measured(str(case), case.compete)]
    blocks = {name: measured(name, table) for name, table in TABLES.items()}
    rows = [measured(case.name, partial(pictures.row, case=case)) for case in pictures.CASES]
    blocks["pictures"] = pictures.table(rows)
    blocks |= {"machine": machine, "peers": peers.table(contests), "lead": peers.summary(contests)}
    for page in "docs/performance.md", "README.md":
        fill(PROJECT / page, blocks)
    chart.write(contests, PROJECT / "docs" / "performance.svg")


if __name__ == "__main__":
    main()
