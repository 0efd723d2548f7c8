"""Runs three jobs at a usual size and at ten times that, and prints their time and peak memory.

MODEL must have a context of 32,000 tokens. The others may be vocabularies. For Linux.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from random_model import as_type, write_model
from shapes import Shape

# So small that the time is that of `batch` itself.
BATCH_SHAPE = Shape("llama", 1, 32, 32, 2, 1, 16, 331)

Job = Callable[[Path, int], list[object]]  # writes the input of a size, and gives the arguments


def tokenizing(vocabulary: Path, text: str, folder: Path, size: int) -> list[object]:
    (folder / "text").write_text((text * (size // len(text) + 1))[:size], "utf-8")
    return ["tokenize", vocabulary, "-f", folder / "text"]


def reading(model: Path, folder: Path, size: int) -> list[object]:
    # No vocabulary of random_model.py has a token for two of these.
    return ["run", model, "--raw", "-p", "7" * size, "-n", 16, "--ignore-eos", "--no-prompt-cache"]


def answering(folder: Path, size: int) -> list[object]:
    with (folder / "in").open("w") as lines:
        for number in range(size):
            body = {"messages": [{"role": "user", "content": str(number)}], "max_tokens": 1}
            request = {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
            print(json.dumps(request), file=lines)
    model = write_model(folder / "model", BATCH_SHAPE, as_type("Q8_0"))
    return ["batch", model, folder / "in", "--output", folder / "out"]


def cost(job: Job, size: int) -> str:
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jmodels_cli", *map(str, job(Path(folder), size))]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[3]} failed")
        return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss >> 10} MiB"


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("vocabularies", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(text: Path, model: Path, vocabularies: tuple[Path, ...]) -> None:
    texts = {"prose": text.read_text("utf-8"), "one letter": "a", "spaces": " ", "newlines": "\n"}
    jobs: dict[str, tuple[Job, int]] = {
        f"`tokenize`, {path.stem}, {kind}": (partial(tokenizing, path, sample), 100_000)
        for path in vocabularies
        for kind, sample in texts.items()
    }
    jobs[f"`run`, {model.stem}"] = partial(reading, model), 3200
    jobs["`batch`"] = answering, 10_000
    click.echo(
        "| Job | Size | At size 1 | At that size | At ten times |\n|---|---:|---:|---:|---:|"
    )
    for name, (job, size) in jobs.items():
        costs = (cost(job, count) for count in (1, size, 10 * size))
        click.echo(f"| {name} | {size:,} | {' | '.join(costs)} |")


if __name__ == "__main__":
    main()
