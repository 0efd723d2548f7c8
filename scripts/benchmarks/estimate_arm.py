"""Estimates the NEON kernels' multiply-adds per cycle with llvm-mca. It measures nothing.

Each loop is the compiler's own output for the innermost loop over blocks. llvm-mca assumes that
every load hits the first-level cache, so decode on a real machine is slower, and bound by memory.
"""

import re
import runpy
import subprocess
from collections.abc import Iterator

import click

# int8 multiply-adds in one instruction, and how many such a core starts in a cycle.
PRODUCTS = {"sdot": 16, "smmla": 32}
PIPES = {"neoverse-n1": 2, "neoverse-v1": 4, "neoverse-v2": 4}
FORMATS = ("Q4_0", "Q4_K", "Q5_0", "Q6_K", "Q8_0", "per_channel")
ITERATIONS = 200


def innermost_loops(assembly: str, function: str) -> Iterator[list[str]]:
    """Instructions from a label to a branch back to it, with no other branch between."""
    body = assembly.split(f"\n{function}:")[1].split(".cfi_endproc")[0]
    for block in re.split(r"^(?=\.L\w+:)", body, flags=re.MULTILINE)[1:]:
        label = block.split(":")[0]
        lines = re.findall(r"^\t([a-z].*?)\s*(?://.*)?$", block, flags=re.MULTILINE)
        branches = [at for at, line in enumerate(lines) if re.search(r"\.L(BB)?\d", line)]
        if branches and lines[branches[0]].endswith(label):
            yield lines[: branches[0]]


def products(loop: list[str]) -> int:
    return sum(PRODUCTS.get(line.split()[0], 0) for line in loop)


def rate(llvm_mca: str, cpu: str, loop: list[str]) -> float:
    command = [llvm_mca, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATIONS}"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return products(loop) * ITERATIONS / int(re.findall(r"Total Cycles: +(\d+)", report)[0])


@click.command(help=__doc__)
@click.option("--compiler", default="aarch64-linux-gnu-gcc", show_default=True)
@click.option("--llvm-mca", default="llvm-mca-19", show_default=True)
def main(compiler: str, llvm_mca: str) -> None:
    flags = runpy.run_path("native/build.py")["FLAGS"]
    click.echo(f"| Kernel | Core | Limit | {' | '.join(FORMATS)} | Spills |")
    click.echo("|---" * (len(FORMATS) + 4) + "|")
    for isa, instruction, phases in (
        ("neon", "sdot", ("prefill", "decode")),
        ("neon_i8mm", "smmla", ("prefill",)),
    ):
        command = [*compiler.split(), *flags, "-fPIC", "-S", "-o-", f"native/isa/{isa}/kernels.c"]
        assembly = subprocess.check_output(command, text=True)
        for phase in phases:
            loops = [_find(assembly, name, instruction, phase) for name in FORMATS]
            spills = sum("[sp" in line for loop in loops for line in loop)
            for cpu, pipes in PIPES.items():
                if (cpu, instruction) != ("neoverse-n1", "smmla"):
                    rates = " | ".join(f"{rate(llvm_mca, cpu, loop):.0f}" for loop in loops)
                    limit = pipes * PRODUCTS[instruction]
                    click.echo(
                        f"| `{instruction}` {phase} | {cpu} | {limit} | {rates} | {spills} |"
                    )


def _find(assembly: str, name: str, instruction: str, phase: str) -> list[str]:
    """Decode's loops prefetch, and of those the one for a single token multiplies least per
    prefetch. Prefill's loop reads what was staged."""
    loops = [
        loop
        for loop in innermost_loops(assembly, f"multiply_{name}")
        if any(line.startswith(instruction) for line in loop)
        and any(line.startswith("prfm") for line in loop) == (phase == "decode")
    ]
    return min(loops, key=lambda loop: products(loop) / (1 + sum("prfm" in x for x in loop)))


if __name__ == "__main__":
    main()
