"""One engine's turn in embeddings.py: ENGINE MODEL SETTING OUT.npy, with the texts on stdin.

It prints texts per second, on two threads and without the time to load.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

THREADS = 2
LIMIT = 256
ONNX_REPOSITORY = "Xenova/all-MiniLM-L6-v2"

Embed = Callable[[list[str]], Any]


def jmodels(path: str, policy: str) -> Embed:
    from jmodels_cli import Model

    model = Model.load(path, threads=THREADS, policy=policy)
    return lambda texts: model.embed(texts, truncate=True)


def llama_cpp(path: str, flash_attention: str) -> Embed:
    from llama_cpp import Llama

    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), LIMIT)
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), THREADS)
    flash = flash_attention == "1"
    model = Llama(path, embedding=True, flash_attn=flash, verbose=False, **sizes, **threads)
    return lambda texts: model.embed(texts, normalize=True)


def torch(name: str, batch_size: str) -> Embed:
    from sentence_transformers import SentenceTransformer
    from torch import set_num_threads

    set_num_threads(THREADS)
    model = SentenceTransformer(name, device="cpu")
    return lambda texts: model.encode(texts, batch_size=int(batch_size))


def onnx(file: str, batch_size: str) -> Embed:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    path = hf_hub_download(ONNX_REPOSITORY, f"onnx/{file}")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LIMIT)

    def embed(texts: list[str]) -> Any:
        ids = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        vectors = {}
        for start in range(0, len(order), int(batch_size)):
            batch = order[start : start + int(batch_size)]
            padded = np.array([ids[i] + [0] * (len(ids[batch[-1]]) - len(ids[i])) for i in batch])
            mask = np.sign(padded)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            for index, states in zip(batch, session.run(None, inputs)[0], strict=True):
                total = states[: len(ids[index])].sum(0)
                vectors[index] = total / np.linalg.norm(total)
        return [vectors[index] for index in range(len(texts))]

    return embed


def main(engine: str, model: str, setting: str, out: str) -> None:
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    embed = {f.__name__: f for f in (jmodels, llama_cpp, torch, onnx)}[engine](model, setting)
    texts = json.load(sys.stdin)
    embed(["warm " * 100] * 8)
    start = time.perf_counter()
    vectors = embed(texts)
    print(len(texts) / (time.perf_counter() - start))
    np.save(out, np.array(vectors, np.float32))


if __name__ == "__main__":
    main(*sys.argv[1:])
