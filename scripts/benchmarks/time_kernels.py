"""Times each slot of the kernel table, and compares it with scalar.

It builds time_kernels.c with the library's own sources and flags, and needs no model. A line gives
the median of nine rounds. Matrices have 4,096 rows and are read from memory, as are KV pages.
Instruction sets that this CPU lacks are skipped.

\b
Examples:
  python scripts/benchmarks/time_kernels.py Q4_K Q6_K --isa avx2 --rows 1,8,256
  python scripts/benchmarks/time_kernels.py attend --heads 32,32,64 --depth 2048 --rows 1
"""

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import click

PROJECT = Path(__file__).resolve().parents[2]
STRIP_SLOTS = (
    "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 Q2_K Q3_K IQ4_XS Q4_K Q5_K Q6_K "
    "IQ3_S IQ3_XXS IQ2_XS IQ2_XXS IQ1_S IQ1_M TQ2_0 NVFP4 Q1_0 Q2_0 PQ2_0 per_channel"
)
OPERATION_SLOTS = (
    "embed norm quantize_rows gated multiply angles heads attend merge convolve delta scan "
    "route scatter mix select"
)
ISAS = "avx2,avx512,avx-vnni,avx512-vnni,neon,neon-i8mm,sme"


def build(compiler: str, isas: list[str]) -> Path:
    """Instruction sets that will not be timed stand empty, since each takes long to compile."""
    os.chdir(PROJECT)
    recipe = runpy.run_path("native/build.py")
    folder = Path("build/time_kernels")
    folder.mkdir(parents=True, exist_ok=True)
    wanted = {"scalar", *(isa.replace("sme", "neon-i8mm").replace("-", "_") for isa in isas)}
    unwanted = [p for p in Path("native/isa").glob("*/kernels.c") if p.parent.name not in wanted]
    stubs = folder / "stubs.c"
    tables = [path.parent.name for path in unwanted]
    tables += ["sme", "sme2"] * ("neon_i8mm" in tables)
    stubs.write_text("".join(f"const char jm_{table}_kernels = 0;\n" for table in tables))
    sources = [source for source in recipe["SOURCES"] if Path(source) not in unwanted]
    sources += ["scripts/benchmarks/time_kernels.c", str(stubs)]
    command = [*compiler.split(), *recipe["FLAGS"], "-fPIC"]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(
            threads.map(partial(recipe["compile_once"], command, folder=folder), sources)
        )
    program = folder / "time_kernels"
    subprocess.check_call([*compiler.split(), *objects, "-pthread", "-lm", "-o", program])
    return program


@click.command(help=__doc__)
@click.argument(
    "slots", nargs=-1, type=click.Choice(f"{STRIP_SLOTS} {OPERATION_SLOTS}".split()), metavar="SLOT"
)
@click.option("--isa", default=ISAS, show_default=True, help="Instruction sets, or scalar.")
@click.option("--rows", default="1,8,256", show_default=True, help="Rows in a batch.")
@click.option("--threads", type=click.IntRange(1), default=1, show_default=True)
@click.option(
    "--chunks",
    type=click.IntRange(1, 64),
    default=8,
    show_default=True,
    help="The width of the input, in chunks of 256 columns.",
)
@click.option(
    "--depth",
    type=click.IntRange(0),
    default=512,
    show_default=True,
    help="Tokens in the context beforehand.",
)
@click.option(
    "--heads", default="32,8,64", show_default=True, help="Heads, KV heads, and a head's size."
)
@click.option("--compiler", default="cc", show_default=True)
def main(
    slots: tuple[str, ...],
    isa: str,
    rows: str,
    threads: int,
    chunks: int,
    depth: int,
    heads: str,
    compiler: str,
) -> None:
    isas = isa.split(",")
    lines = product(slots or f"{STRIP_SLOTS} {OPERATION_SLOTS}".split(), isas, rows.split(","))
    options = [str(threads), str(256 * chunks), str(depth), *heads.split(",")]
    words = [word for line in lines for word in line]
    sys.exit(subprocess.call([build(compiler, isas), *options, *words]))


if __name__ == "__main__":
    main()
