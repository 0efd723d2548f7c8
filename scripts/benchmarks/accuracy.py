"""Measures each policy's KL divergence from llama.cpp's logits on the dequantized model.

The files are made by llama-quantize from real weights. Exits with 1 if `dequantize` is past 1e-4,
or `packed` past 1.25 times what llama.cpp itself gives on the quantized file.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import click

from fixtures import GPT2, SMOLLM2, llama_cpp_logits, mean_kl
from jmodels_cli import Model

TYPES = "Q8_0,Q6_K,Q5_K_M,Q5_1,Q5_0,Q4_K_M,Q4_1,Q4_0,IQ4_NL,IQ4_XS,MXFP4,Q3_K_M,Q2_K"


def convert(source: str, out: Path, kind: str) -> Path:
    command = [sys.executable, "-m", "jmodels_cli", "convert", source, str(out), "--type", kind]
    subprocess.run([*command, "--force"], check=True, capture_output=True)
    return out


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.option("--llama-cpp-python", "python", required=True, help="A Python that has it.")
@click.option("--llama-quantize", default="llama-quantize", help="The program's path.")
@click.option("--models", default=f"{GPT2},{SMOLLM2}", show_default=True)
@click.option("--types", default=TYPES, show_default=True)
@click.option("--policies", default="packed,dequantize", show_default=True)
@click.option("--tokens", "count", default=384, show_default=True)
def main(
    text: Path, python: str, llama_quantize: str, models: str, types: str, policies: str, count: int
) -> None:
    def quantize(source: Path, out: Path, kind: str) -> Path:
        command = [llama_quantize, "--allow-requantize", str(source), str(out), kind]
        subprocess.run(command, check=True, capture_output=True)
        return out

    columns = ["llama.cpp", *policies.split(",")]
    click.echo(f"| File | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        source, file, floats = (
            Path(folder, f"{name}.gguf") for name in ("source", "file", "floats")
        )
        for name in models.split(","):
            with Model.load(convert(name, source, "F16")) as model:
                tokens = model.tokenize(text.read_text(encoding="utf-8")[: 20 * count])[:count]
            for kind in types.split(","):
                # llama-quantize gives MXFP4 to experts only.
                convert(name, file, kind) if kind == "MXFP4" else quantize(source, file, kind)
                reference = llama_cpp_logits(python, quantize(file, floats, "F32"), tokens)
                found = {"llama.cpp": mean_kl(reference, llama_cpp_logits(python, file, tokens))}
                for policy in columns[1:]:
                    with Model.load(file, policy=policy) as model:
                        found[policy] = mean_kl(reference, model.logits(tokens))
                passed &= found.get("dequantize", 0) < 1e-4
                passed &= found.get("packed", 0) <= 1.25 * found["llama.cpp"]
                cells = [f"{Path(name).name} {kind}", *(f"{kl:.2g}" for kl in found.values())]
                click.echo(f"| {' | '.join(cells)} |")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
