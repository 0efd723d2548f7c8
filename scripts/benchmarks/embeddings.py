"""Texts per second on all-MiniLM-L6-v2, tokenizing included, beside other ways of running it.

The passages are seeded runs of 5 to 150 words from TEXT. The engines take turns, each in a fresh
process, so none remembers a word. The first round tries each peer's variants, and keeps the best.
The peers that pad get their texts sorted by length. Run nothing else meanwhile.
"""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

from jmodels_cli.store.resolving import open_model

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ENGINES = Path(__file__).with_name("embedding_engines.py")
REFERENCE, OURS = "sentence-transformers", "jmodels Q8_0"


def passages(text: str, count: int) -> list[str]:
    words, generator = text.replace("<unk>", "").split(), random.Random(0)
    spans = [
        (generator.randrange(len(words) - 150), generator.randint(5, 150)) for _ in range(count)
    ]
    return [" ".join(words[start : start + length]) for start, length in spans]


def contenders(llama_cpp_python: str) -> dict[str, list[list[str]]]:
    """Lists each engine's variants, as its Python, its name, its model and a setting."""
    f16, q8 = (str(open_model(f"{MODEL}:{kind}").path) for kind in ("F16", "Q8_0"))
    python, batches = sys.executable, ("1", "8", "32")
    return {
        OURS: [[python, "jmodels", q8, "packed"]],
        "jmodels F16": [[python, "jmodels", f16, "packed"]],
        "llama.cpp Q8_0": [[llama_cpp_python, "llama_cpp", q8, flash] for flash in "01"],
        "llama.cpp F16": [[llama_cpp_python, "llama_cpp", f16, flash] for flash in "01"],
        REFERENCE: [[python, "torch", MODEL, size] for size in batches[1:]],
        "ONNX Runtime": [[python, "onnx", "model.onnx", size] for size in batches[:2]],
        "ONNX Runtime, int8": [
            [python, "onnx", "model_quantized.onnx", size] for size in batches[:2]
        ],
    }


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.option("--llama-cpp-python", required=True, help="A Python that has llama-cpp-python.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--count", default=1000, show_default=True)
def main(text: Path, llama_cpp_python: str, rounds: int, count: int) -> None:
    texts = json.dumps(passages(text.read_text("utf-8"), count)).encode()
    engines, vectors = contenders(llama_cpp_python), {}
    rates: dict[str, list[float]] = {name: [] for name in engines}
    with TemporaryDirectory() as folder:
        out = Path(folder, "vectors.npy")
        for _ in range(rounds):
            for name, variants in engines.items():
                trials = []
                for python, *arguments in variants:
                    rate = subprocess.check_output([python, ENGINES, *arguments, out], input=texts)
                    trials.append((float(rate), [python, *arguments], np.load(out)))
                best, variant, vectors[name] = max(trials, key=lambda trial: trial[0])
                rates[name].append(best)
                engines[name] = [variant]

    click.echo("| Engine | Setting | Texts/s | Ratio | Lowest cosine | Mean cosine |")
    click.echo("|---|---|---:|---:|---:|---:|")
    for name, found in rates.items():
        ratio = statistics.median(a / b for a, b in zip(rates[OURS], found, strict=True))
        cosines = (vectors[name].astype(float) * vectors[REFERENCE]).sum(1)
        click.echo(
            f"| {name} | {engines[name][0][-1]} | {statistics.median(found):.1f} | {ratio:.2f} "
            f"| {cosines.min():.5f} | {cosines.mean():.5f} |"
        )


if __name__ == "__main__":
    main()
