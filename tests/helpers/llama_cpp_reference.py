"""llama.cpp as a reference. Run it with a Python that has llama-cpp-python."""

import argparse
import json
import os
import sys

import llama_cpp
import numpy as np
from llama_cpp import Llama


def logits(arguments: argparse.Namespace) -> None:
    """Reads token ids as JSON, and writes each one's logits as float32."""
    tokens = json.load(sys.stdin)
    adapter = {"lora_path": arguments.lora, "lora_scale": arguments.lora_scale}
    model = Llama(arguments.model, n_ctx=len(tokens) + 1, logits_all=True, verbose=False, **adapter)
    model.eval(tokens)
    sys.stdout.buffer.write(model.scores[: len(tokens)].astype(np.float32).tobytes())
    sys.stdout.flush()
    os._exit(0)  # The binding crashes as it frees a model that has an adapter.


def pooled(arguments: argparse.Namespace) -> None:
    """Reads lists of token ids as JSON, and prints each one's vector or first score."""
    model, rows = Llama(arguments.model, embedding=True, flash_attn=False, verbose=False), []
    is_reranker = model.pooling_type() == llama_cpp.LLAMA_POOLING_TYPE_RANK
    for tokens in json.load(sys.stdin):
        model.tokenize = lambda *_, tokens=tokens: tokens
        rows.append(model.embed("")[: 1 if is_reranker else None])
    print(json.dumps(rows))


def to_floats(arguments: argparse.Namespace) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.allow_requantize = llama_cpp.LLAMA_FTYPE_ALL_F32, True
    paths = map(os.fsencode, (arguments.model, arguments.out))
    sys.exit(llama_cpp.llama_model_quantize(*paths, settings))


def main() -> None:
    tasks = {task.__name__: task for task in (logits, pooled, to_floats)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model")
    parser.add_argument("--out")
    parser.add_argument("--lora")
    parser.add_argument("--lora-scale", type=float, default=1)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
