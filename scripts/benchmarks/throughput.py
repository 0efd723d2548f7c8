"""Eight requests to `jmodels serve` at once and in turn, beside llama.cpp's batched decode."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fixtures import Server, serving
from measuring import PEER_SCRIPT, THREADS, Setup, markdown

FILES = "smollm2-135m-Q4_K_M", "llama-3.2-1b-shape-Q4_K_M"
ROUNDS = 3
REQUESTS = 8
TOKENS = 24


def table(setup: Setup) -> str:
    rows = []
    for name in FILES:
        file = setup.model(name)
        samples = []
        with serving(file, "--threads", THREADS) as server:
            for turn in range(ROUNDS):
                alone, expected = _rate(server, 1, 300 + turn)
                together, texts = _rate(server, REQUESTS, 300 + turn)
                assert texts == expected, "an answer changed with the other requests"
                theirs = _peer_rate(setup.llama_cpp_python, file)
                samples.append((alone, together, theirs, together / theirs))
        *rates, ratio = np.median(samples, axis=0)
        rows.append([name, *(f"{rate:.1f}" for rate in rates), f"{ratio:.2f}"])
    return markdown(["File", "In turn", "At once", "llama.cpp, at once", "Ratio"], rows)


def _rate(server: Server, together: int, first_token: int) -> tuple[float, list[str]]:
    def ask(number: int) -> str:
        body = {"prompt": [first_token + number], "seed": number}
        body |= {"max_tokens": TOKENS, "ignore_eos": True}
        return str(server.ask("/v1/completions", body)[1]["choices"][0]["text"])

    start = time.perf_counter()
    with ThreadPoolExecutor(together) as clients:
        texts = list(clients.map(ask, range(REQUESTS)))
    return REQUESTS * TOKENS / (time.perf_counter() - start), texts


def _peer_rate(python: str, file: Path) -> float:
    options = "--threads", THREADS, "--generate", TOKENS, "--sequences", REQUESTS
    command = python, PEER_SCRIPT, "batched", file, *options
    return float(subprocess.check_output(list(map(str, command))))
