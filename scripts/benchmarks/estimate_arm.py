"""Estimates the Arm kernels' multiply-adds per cycle. It measures nothing.

qemu traces one whole call of a kernel, with its staging and unpacking, and llvm-mca schedules that
trace on a model of a core. Every load is taken to hit the first-level cache, and every branch to be
predicted. So decode on a real machine is slower, and bound by memory.

\b
Examples:
  python scripts/benchmarks/estimate_arm.py --json
  python scripts/benchmarks/estimate_arm.py Q4_K attend --tokens 1,8 --compiler gcc
"""

import json
import os
import re
import runpy
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

import click

HARNESS = Path(__file__).resolve().with_suffix(".c")
COMPILERS = {
    "clang": ["clang-19", "--target=aarch64-linux-gnu"],
    "gcc": ["aarch64-linux-gnu-gcc"],
}
CORES = {"neon": ("neoverse-n1", "neoverse-v2"), "neon-i8mm": ("neoverse-v2",)}
# Instructions that a core decodes in a cycle. llvm-mca has no model of that limit.
DECODE_WIDTHS = {"neoverse-n1": 4, "neoverse-v2": 8}

COMMON_FORMATS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
# What selects each kernel in the harness.
QUANTIZED_KERNELS = {
    **{name: f"SLOT={name}_SLOT" for name in f"{COMMON_FORMATS} Q2_K Q3_K".split()},
    "per_channel": "SLOT=PER_CHANNEL_SLOT",
}
KERNELS = {
    **QUANTIZED_KERNELS,
    **{name: f"SLOT={name}" for name in ("F32", "F16", "BF16")},
    "attend": "QUANTIZED_CACHE=0",
    "attend_q8": "QUANTIZED_CACHE=1",
}
COLUMNS = 2048
FLOAT_COLUMNS = 512  # and the positions that attention reads
# Instructions in a piece of a trace. Filling and draining the pipeline adds under 1% to so many.
FEWEST_IN_PIECE = 15_000

# The addresses of instructions that run one after another.
Block = tuple[int, ...]
Piece = tuple[Block, ...]


@dataclass(frozen=True)
class Estimate:
    core: str
    isa: str
    format: str
    tokens: int
    per_cycle: float


def build(compiler: str, isa: str, kernel: str, program: Path) -> None:
    flags = runpy.run_path("native/build.py")["FLAGS"]
    source = f"isa/{isa.replace('-', '_')}/kernels.c"
    choices = ["-Inative", f'-DKERNELS="{source}"', f"-D{KERNELS[kernel]}"]
    command = [*COMPILERS[compiler], *flags, "-w", "-fPIC", "-static", *choices]
    subprocess.check_call([*command, HARNESS, "-o", program])


def disassemble(program: Path) -> dict[int, str]:
    """The instruction at each address, in a form that llvm-mca takes."""
    command = ["llvm-objdump-19", "--disassemble", "--no-show-raw-insn", str(program)]
    listing = subprocess.check_output(command, text=True)
    listing = re.sub(r"0x\w+ <.*>", "target", listing)
    # llvm-mca charges 100 cycles for a call, whose instructions the trace already has.
    listing = re.sub(r"\tbl(r?)\t", r"\tb\1\t", listing)
    lines = re.findall(r"^ +(\w+): +\t(.*)", listing, flags=re.MULTILINE)
    return {int(address, 16): instruction for address, instruction in lines}


def read_trace(log: str) -> list[Block]:
    """qemu lists a block's instructions when it translates it, and names the block at each run."""
    blocks = {}
    for listing in re.findall(r"^IN:.*\n((?:0x.*\n)+)", log, flags=re.MULTILINE):
        addresses = tuple(int(line.split(":")[0], 16) for line in listing.splitlines())
        blocks[addresses[0]] = addresses
    _, between_marks, _ = log.split("] trace_mark\n")
    starts = re.findall(r"^Trace .*?\[\w+/(\w+)/", between_marks, flags=re.MULTILINE)
    return [blocks[int(start, 16)] for start in starts]


def trace(program: Path, tokens: int, length: int) -> tuple[int, list[Block]]:
    """The multiply-adds of one call, and the blocks that it runs."""
    log = program.with_suffix(".log")
    qemu = ["qemu-aarch64", "-cpu", "max,sve=off,sme=off", "-d", "in_asm,exec,nochain"]
    products = subprocess.check_output([*qemu, "-D", log, program, str(tokens), str(length)])
    return int(products), read_trace(log.read_text())


def cut_before(blocks: list[Block], head: Block) -> Counter[Piece]:
    """Pieces of the trace that each begin with `head`, and how often each comes."""
    pieces: Counter[Piece] = Counter()
    piece: list[Block] = []
    size = 0
    for block in blocks:
        if block == head and size >= FEWEST_IN_PIECE:
            pieces[tuple(piece)] += 1
            piece = []
            size = 0
        piece.append(block)
        size += len(block)
    pieces[tuple(piece)] += 1
    return pieces


def find_repeats(blocks: list[Block]) -> Counter[Piece]:
    """llvm-mca is slow, so the trace is cut at the loop that leaves it the least to schedule."""
    most_runs = 1 + sum(map(len, blocks)) // FEWEST_IN_PIECE * 8
    head_by_runs = {runs: block for block, runs in Counter(blocks).items() if runs <= most_runs}
    cuts = (cut_before(blocks, head) for head in head_by_runs.values())
    return min(cuts, key=lambda pieces: sum(len(block) for piece in pieces for block in piece))


def schedule(core: str, instructions: list[str]) -> float:
    """The cycles that a core takes, from an empty pipeline to an empty one."""
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=1"]
    views = ["-instruction-info=false", "-resource-pressure=false"]
    done = subprocess.run(
        [*command, *views], input="\n".join(instructions), text=True, capture_output=True
    )
    if done.returncode:
        raise click.ClickException(f"llvm-mca failed: {done.stderr}")
    [cycles] = re.findall(r"Total Cycles: +(\d+)", done.stdout)
    return max(int(cycles), len(instructions) / DECODE_WIDTHS[core])


def count_cycles(core: str, pieces: Counter[Piece], listing: dict[int, str]) -> float:
    return sum(
        runs * schedule(core, [listing[address] for block in piece for address in block])
        for piece, runs in pieces.items()
    )


def estimate(compiler: str, isa: str, kernel: str, batches: list[int]) -> Iterator[Estimate]:
    length = COLUMNS if kernel in QUANTIZED_KERNELS else FLOAT_COLUMNS
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "kernel"
        build(compiler, isa, kernel, program)
        listing = disassemble(program)
        for tokens in batches:
            products, blocks = trace(program, tokens, length)
            pieces = find_repeats(blocks)
            for core in CORES[isa]:
                per_cycle = products / count_cycles(core, pieces, listing)
                yield Estimate(core, isa, kernel, tokens, round(per_cycle, 2))


def print_row(kernel: str, estimates: list[Estimate]) -> None:
    def column(estimate: Estimate) -> tuple[str, str]:
        return estimate.isa, estimate.core

    cells = [
        ", ".join(f"{estimate.per_cycle:.1f}" for estimate in group)
        for _, group in groupby(sorted(estimates, key=column), column)
    ]
    click.echo(f"| {kernel} | {' | '.join(cells)} |")


@click.command(help=__doc__)
@click.argument("kernels", nargs=-1, type=click.Choice(list(KERNELS)), metavar="[KERNEL]...")
@click.option(
    "--tokens",
    default="1,4,8,128",
    show_default=True,
    type=lambda text: [int(count) for count in text.split(",")],
    metavar="COUNTS",
    help="Tokens in a batch.",
)
@click.option("--compiler", type=click.Choice(list(COMPILERS)), default="clang", show_default=True)
@click.option(
    "--project",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=HARNESS.parents[2],
    help="Another checkout, whose kernels to model.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects, not a table.")
def main(
    kernels: tuple[str, ...], tokens: list[int], compiler: str, project: Path, as_json: bool
) -> None:
    os.chdir(project)
    if not as_json:
        columns = [f"`{isa}`, {core}" for isa, cores in CORES.items() for core in cores]
        click.echo(f"| Tokens: {', '.join(map(str, tokens))} | {' | '.join(columns)} |")
        click.echo("|---" * (1 + len(columns)) + "|")
    everything = []
    for kernel in kernels or COMMON_FORMATS.split():
        row = [found for isa in CORES for found in estimate(compiler, isa, kernel, tokens)]
        everything += row
        if not as_json:
            print_row(kernel, row)
    if as_json:
        click.echo(json.dumps([asdict(found) for found in everything], indent=2))


if __name__ == "__main__":
    main()
