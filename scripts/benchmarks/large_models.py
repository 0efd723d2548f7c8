"""Times a large model from the start of the process to its Nth token, beside the peers.

It packs the model first. The engines take turns at a prompt of a few tokens and a reply of random
ones, which reach all experts alike. The peers map the file, and neither repack nor warm up.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

from jmodels_cli.store.cache_folder import packed_files
from reference import PEER_SCRIPT

PROMPT, PROMPT_TOKENS = "the sea", "4"
JMODELS = [sys.executable, "-m", "jmodels_cli"]


def seconds_until(command: list[str], mark: bytes) -> float:
    """Stops the clock at a mark in the output, so that no engine pays for its way out."""
    start, output = time.perf_counter(), b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        while mark not in output:
            if not (more := os.read(process.stdout.fileno(), 1 << 16)):
                raise click.ClickException(f"failed: {' '.join(command)}")
            output += more
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--ik-bench", required=True, help="The path of ik_llama.cpp's llama-bench.")
@click.option("--llama-cpp-python", "python", required=True, help="A Python that has it.")
@click.option("--tokens", default=1, show_default=True)
@click.option("--cold", is_flag=True, help="Drop the files from the page cache before each run.")
@click.option("--rounds", default=5, show_default=True)
@click.option("--threads", default="2", show_default=True)
def main(
    file: Path, ik_bench: str, python: str, tokens: int, cold: bool, rounds: int, threads: str
) -> None:
    if not packed_files(file):
        subprocess.run([*JMODELS, "pack", file], check=True)
    ours = [*JMODELS, "run", str(file), "--raw", "-p", PROMPT, "-n", str(tokens), "-t", threads]
    ours += ["--temp", "100", "--ignore-eos", "--json"]
    ik = [ik_bench, "-m", str(file), "-t", threads, "-r", "1", "-w", "0", "-o", "json", "-p", "0"]
    ik += ["-n", "0", "-pg", f"{PROMPT_TOKENS},{tokens - 1}"]
    llama_cpp = [python, str(PEER_SCRIPT), "mapped", str(file), "--threads", threads]
    llama_cpp += ["--prompt", PROMPT_TOKENS, "--generate", str(tokens - 1)]
    engines = {
        "jmodels": (ours, b"token_ids"),
        "ik_llama.cpp": (ik, b"avg_ts"),
        **({"ik_llama.cpp --defer-experts": ([*ik, "--defer-experts"], b"avg_ts")} if cold else {}),
        "llama.cpp": (llama_cpp, b"done"),
    }
    times: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(0 if cold else -1, rounds):  # The first warm round only fills the cache.
        for name, (command, mark) in engines.items():
            drop_from_page_cache([file, *packed_files(file)] if cold else [])
            seconds = seconds_until(command, mark)
            times[name] += [seconds] * (turn >= 0)

    click.echo("| Engine | Seconds | Ours over it | Rounds |\n|---|---:|---:|---|")
    for name, found in times.items():
        ratio = statistics.median(a / b for a, b in zip(times["jmodels"], found, strict=True))
        each = ", ".join(f"{seconds:.1f}" for seconds in found)
        click.echo(f"| {name} | {statistics.median(found):.2f} | {ratio:.2f} | {each} |")


if __name__ == "__main__":
    main()
