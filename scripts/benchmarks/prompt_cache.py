"""The time that `jmodels run` takes to its first token, for two questions about one document."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from jmodels_cli import Model
from measuring import JMODELS, THREADS, Setup, markdown

FILES = "gemma-3-1b-shape-Q4_K_M", "qwen3.5-0.8b-shape-Q4_K_M"
ROUNDS = 3
DOCUMENT_TOKENS = 2000


def table(setup: Setup) -> str:
    rows = []
    for name in FILES:
        file = setup.model(name)
        with Model.load(file) as model:
            tokens = model.tokenize(setup.text.read_text("utf-8")[:20000])
            document = model.detokenize(tokens[:DOCUMENT_TOKENS])
        medians = np.median([_round(file, document) for _ in range(ROUNDS)], axis=0)
        rows.append([name, *(f"{seconds:.1f} s" for seconds in medians)])
    return markdown(["File", "No cache", "A first question", "A second"], rows)


def _round(file: Path, document: str) -> list[float]:
    def seconds(*arguments: str) -> float:
        command = [*JMODELS, "run", str(file), "-n", "1", "-q", "-t", str(THREADS), *arguments]
        start = time.perf_counter()
        subprocess.check_output(command, input=document.encode(), env=environment)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JMODELS_CACHE_DIR": folder}
        first = "Who is this about?"
        return [seconds(first, "--no-prompt-cache"), seconds(first), seconds("When was it?")]
