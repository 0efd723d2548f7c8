"""Measures each policy's KL divergence from llama.cpp's logits on the dequantized model.

The files are made by llama-quantize: from SmolLM2's real weights, and from a small random Gemma 3
whose window the prompt crosses. Exits with 1 if `dequantize` is past 1e-4, or `packed` past 1.25
times what llama.cpp itself gives on the quantized file.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import click

from jmodels_cli import Model
from jmodels_cli.choices import POLICIES
from make_models import GEMMA_KEYS, SMOLLM2
from random_model import Shape, as_type, write_model
from reference import llama_cpp_logits, mean_kl

GEMMA = Shape("gemma3", 6, 512, 1024, 4, 1, 256, 4096, keys=GEMMA_KEYS)
TYPES = "Q8_0,Q5_K_M,Q4_K_M,Q4_0"


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.option("--llama-cpp-python", "python", required=True, help="A Python that has it.")
@click.option("--llama-quantize", default="llama-quantize", help="The program's path.")
@click.option("--types", default=TYPES, show_default=True)
@click.option("--tokens", "count", default=640, show_default=True)
def main(text: Path, python: str, llama_quantize: str, types: str, count: int) -> None:
    def quantize(source: Path, name: str, kind: str) -> Path:
        out = source.with_name(name)
        subprocess.run(
            [llama_quantize, "--allow-requantize", source, out, kind],
            check=True,
            capture_output=True,
        )
        return out

    click.echo(f"| File | llama.cpp | {' | '.join(POLICIES)} |\n|{'---|' * (2 + len(POLICIES))}")
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        smollm2 = Path(folder, "smollm2.gguf")
        subprocess.run(
            [sys.executable, "-m", "jmodels_cli", "convert", SMOLLM2, smollm2, "--type", "F16"],
            check=True,
        )
        gemma = write_model(Path(folder, "gemma.gguf"), GEMMA, as_type("F16"))
        for label, source in ("SmolLM2", smollm2), ("Gemma 3, random", gemma):
            with Model.load(source) as model:
                tokens = model.tokenize(text.read_text(encoding="utf-8")[: 20 * count])[:count]
            for kind in types.split(","):
                file = quantize(source, "quantized.gguf", kind)
                reference = llama_cpp_logits(python, quantize(file, "float.gguf", "F32"), tokens)
                found = {"llama.cpp": mean_kl(reference, llama_cpp_logits(python, file, tokens))}
                for policy in POLICIES:
                    with Model.load(file, policy=policy) as model:
                        found[policy] = mean_kl(reference, model.logits(tokens))
                passed &= (
                    found["dequantize"] < 1e-4 and found["packed"] <= 1.25 * found["llama.cpp"]
                )
                click.echo(
                    f"| {label} {kind} | {' | '.join(f'{kl:.2g}' for kl in found.values())} |"
                )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
