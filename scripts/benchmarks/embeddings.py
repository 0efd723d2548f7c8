"""Texts per second on all-MiniLM-L6-v2, tokenizing included, beside other ways of running it.

The passages are seeded runs of 5 to 150 words from TEXT. The engines take turns, each in a fresh
process, so none remembers a word. The first round tries each peer's variants, and keeps the best.
The peers that pad get their texts sorted by length.
"""

import json
import random
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from jmodels_cli.store.resolving import open_model
from measuring import Setup, markdown, median_ratio

ROUNDS = 3
COUNT = 400
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ENGINES = Path(__file__).with_name("embedding_engines.py")
REFERENCE = "sentence-transformers"
OURS = "jmodels Q8_0"


def passages(text: str, count: int) -> list[str]:
    words = text.replace("<unk>", "").split()
    generator = random.Random(0)
    spans = [
        (generator.randrange(len(words) - 150), generator.randint(5, 150)) for _ in range(count)
    ]
    return [" ".join(words[start : start + length]) for start, length in spans]


def contenders(llama_cpp_python: str) -> dict[str, list[list[str]]]:
    """Lists each engine's variants, as its Python, its name, its model and a setting."""
    f16, q8 = (str(open_model(f"{MODEL}:{kind}").path) for kind in ("F16", "Q8_0"))
    python = sys.executable
    batches = ("1", "8", "32")
    return {
        OURS: [[python, "jmodels", q8, "packed"]],
        "jmodels F16": [[python, "jmodels", f16, "packed"]],
        "llama.cpp Q8_0": [[llama_cpp_python, "llama_cpp", q8, flash] for flash in "01"],
        REFERENCE: [[python, "torch", MODEL, size] for size in batches[1:]],
        "ONNX Runtime": [[python, "onnx", "model.onnx", size] for size in batches[:2]],
        "ONNX Runtime, int8": [
            [python, "onnx", "model_quantized.onnx", size] for size in batches[:2]
        ],
    }


def table(setup: Setup) -> str:
    texts = json.dumps(passages(setup.text.read_text("utf-8"), COUNT)).encode()
    engines = contenders(setup.llama_cpp_python)
    vectors = {}
    rates: dict[str, list[float]] = {name: [] for name in engines}
    with TemporaryDirectory() as folder:
        out = Path(folder, "vectors.npy")
        for _ in range(ROUNDS):
            for name, variants in engines.items():
                trials = []
                for python, *arguments in variants:
                    rate = subprocess.check_output([python, ENGINES, *arguments, out], input=texts)
                    trials.append((float(rate), [python, *arguments], np.load(out)))
                best, variant, vectors[name] = max(trials, key=lambda trial: trial[0])
                rates[name].append(best)
                engines[name] = [variant]

    rows = []
    for name, found in rates.items():
        lowest = (vectors[name].astype(float) * vectors[REFERENCE]).sum(1).min()
        ratio = median_ratio(rates[OURS], found)
        rows.append([name, f"{statistics.median(found):.1f}", f"{ratio:.2f}", f"{lowest:.4f}"])
    return markdown(["Engine", "Texts/s", f"{OURS} over it", "Lowest cosine"], rows)
