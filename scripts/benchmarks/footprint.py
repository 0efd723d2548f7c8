"""Measures the time from process start to the first token, and the peak memory of a short prompt.

Times are medians over alternating runs of a raw prompt, with the file in the page cache. The peak
is from one more run, through the chat template.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

from reference import PEER_SCRIPT

PROMPT = "the sea is salt"
# ru_maxrss is in bytes on macOS and in KiB on Linux.
PEAK_UNITS_PER_MIB = 1 << (20 if sys.platform == "darwin" else 10)


def first_output(command: list[str]) -> tuple[float, float]:
    """Seconds until the command's first byte, and its peak in MiB."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss / PEAK_UNITS_PER_MIB


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--llama-cpp-python", "python", required=True, help="A Python that has it.")
@click.option("--rounds", default=5, show_default=True)
@click.option("--threads", default="2", show_default=True)
def main(files: list[Path], python: str, rounds: int, threads: str) -> None:
    jmodels = [sys.executable, "-m", "jmodels_cli"]
    seconds = statistics.median(first_output([*jmodels, "--help"])[0] for _ in range(2 * rounds))
    click.echo(f"`--help` takes {seconds:.2f} s.\n")
    click.echo("| File | First token | llama-cpp-python's | Peak memory past the file's size |")
    click.echo("|---|---:|---:|---:|")
    for file in files:
        ours = [*jmodels, "run", str(file), "-p", PROMPT, "-n", "1", "-t", threads]
        theirs = [
            python,
            str(PEER_SCRIPT),
            "first_token",
            str(file),
            "--text",
            PROMPT,
            "--threads",
            threads,
        ]
        # Both get the same few tokens. The template costs only memory, so it is measured for that.
        runs = [(first_output([*ours, "--raw"])[0], first_output(theirs)[0]) for _ in range(rounds)]
        our_time, their_time = map(statistics.median, zip(*runs, strict=True))
        extra = first_output(ours)[1] - file.stat().st_size / (1 << 20)
        click.echo(f"| {file.stem} | {our_time:.2f} s | {their_time:.2f} s | {extra:.0f} MiB |")


if __name__ == "__main__":
    main()
