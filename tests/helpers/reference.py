"""The real models that tests use, llama.cpp's logits, and how far others are from those."""

import json
import subprocess
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
PEER_SCRIPT = Path(__file__).with_name("llama_cpp_reference.py")


def llama_cpp_logits(
    python: str, model: Path, tokens: list[int], *options: object
) -> NDArray[np.float32]:
    command = [python, str(PEER_SCRIPT), "logits", str(model), *map(str, options)]
    output = subprocess.check_output(command, input=json.dumps(tokens).encode())
    return np.frombuffer(output, np.float32).reshape(len(tokens), -1)


def mean_kl(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    """KL(reference || logits) in nats, averaged over the rows."""
    total = 0.0
    for expected, actual in zip(
        map(_log_softmax, reference), map(_log_softmax, logits), strict=True
    ):
        total += float((np.exp(expected) * (expected - actual)).sum())
    return total / len(reference)


def _log_softmax(row: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = row.astype(np.float64) - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
