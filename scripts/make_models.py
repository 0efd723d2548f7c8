"""Makes the benchmark files with llama.cpp's llama-quantize.

SmolLM2 has its real weights. The others are shapes: random weights in files with the sizes and
types of the real ones, which is right for speed, memory and load time, and for nothing else.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import click

from random_model import Shape, as_type, write_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

GEMMA_KEYS = {"attention.sliding_window": 512, "rope.freq_base": 1e6}
GEMMA_1B = Shape("gemma3", 26, 1152, 6912, 4, 1, 256, 262144, context=32768, keys=GEMMA_KEYS)
GEMMA_270M = replace(GEMMA_1B, layers=18, width=640, feed_forward=2048)
LLAMA_1B = Shape(
    "llama",
    16,
    2048,
    8192,
    32,
    8,
    64,
    128256,
    "gpt2",
    131072,
    {"rope.freq_base": 5e5},
    rope_freqs=True,
)

MODELS: dict[str, tuple[Shape | None, tuple[str, ...]]] = {
    "smollm2-135m": (None, ("Q8_0", "Q4_K_M")),
    "gemma-3-270m-shape": (GEMMA_270M, ("Q5_K_M",)),
    "gemma-3-1b-shape": (GEMMA_1B, ("Q4_K_M",)),
    "llama-3.2-1b-shape": (LLAMA_1B, ("Q4_K_M", "Q4_0", "Q8_0")),
}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--llama-quantize", default="llama-quantize", help="The program's path.")
def main(folder: Path, llama_quantize: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (shape, types) in MODELS.items():
        missing = [kind for kind in types if not (folder / f"{name}-{kind}.gguf").exists()]
        if not missing:
            continue
        source = folder / f"{name}-source.gguf"
        if shape:
            write_model(source, shape, as_type("F16"))
        else:
            convert = [sys.executable, "-m", "jmodels_cli", "convert", SMOLLM2, str(source)]
            subprocess.run([*convert, "--type", "F16"], check=True)
        for kind in missing:
            partial = folder / "partial.gguf"
            subprocess.run([llama_quantize, source, partial, kind], check=True, capture_output=True)
            click.echo(partial.rename(folder / f"{name}-{kind}.gguf"))
        source.unlink()


if __name__ == "__main__":
    main()
