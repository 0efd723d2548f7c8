"""llama.cpp's side of our comparisons. Run it with a Python that has llama-cpp-python."""

import argparse
import json
import os
import sys
import time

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


def bench(arguments: argparse.Namespace) -> None:
    """Prints the rates of a prompt, and of single tokens either after it or from the start."""
    model = Llama(
        arguments.model,
        n_ctx=arguments.prompt + arguments.generate,
        n_threads=arguments.threads,
        n_threads_batch=arguments.threads,
        flash_attn=bool(arguments.flash_attention),
        verbose=False,
    )
    random = np.random.default_rng(0)

    def rate(count: int, steps: int) -> float:
        if not count * steps:
            return 0
        batches = random.integers(model.n_vocab(), size=(steps, count)).tolist()
        start = time.perf_counter()
        for batch in batches:
            model.eval(batch)
        return count * steps / (time.perf_counter() - start)

    rate(8, 1)  # faults the weights in
    model.reset()
    prefill = rate(arguments.prompt, 1)
    if not arguments.after_prompt:
        model.reset()
    print(json.dumps([prefill, rate(1, arguments.generate)]))


def batched(arguments: argparse.Namespace) -> None:
    """Prints the rate at which several sequences decode together."""
    count, model = arguments.sequences, Llama(arguments.model, verbose=False)
    settings = llama_cpp.llama_context_default_params()
    settings.n_seq_max, settings.n_ctx = count, count * (arguments.generate + 1)
    settings.n_threads = settings.n_threads_batch = arguments.threads
    context = llama_cpp.llama_init_from_model(model.model, settings)
    batch = llama_cpp.llama_batch_init(count, 0, 1)
    batch.n_tokens, ends = count, []
    for position in range(arguments.generate + 1):  # the first faults the weights in
        for row in range(count):
            batch.token[row], batch.pos[row], batch.logits[row] = 300 + row, position, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, row
        assert llama_cpp.llama_decode(context, batch) == 0
        ends.append(time.perf_counter())
    print(count * arguments.generate / (ends[-1] - ends[0]))


def first_token(arguments: argparse.Namespace) -> None:
    threads = arguments.threads
    model = Llama(arguments.model, n_threads=threads, n_threads_batch=threads, verbose=False)
    print(next(model.generate(model.tokenize(arguments.text.encode()), temp=0)), flush=True)


def mapped(arguments: argparse.Namespace) -> None:
    """Runs a prompt and then single tokens, with no repacking, which would read every weight."""
    settings, threads = llama_cpp.llama_model_default_params(), arguments.threads
    settings.use_extra_bufts = False
    llama_cpp.llama_cpp.llama_model_default_params = lambda: settings
    model = Llama(arguments.model, n_threads=threads, n_threads_batch=threads, verbose=False)
    for count in arguments.prompt, *[1] * arguments.generate:
        model.eval(np.random.default_rng().integers(model.n_vocab(), size=count).tolist())
    print("done", flush=True)


def to_floats(arguments: argparse.Namespace) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.allow_requantize = llama_cpp.LLAMA_FTYPE_ALL_F32, True
    paths = map(os.fsencode, (arguments.model, arguments.out))
    sys.exit(llama_cpp.llama_model_quantize(*paths, settings))


def main() -> None:
    functions = logits, pooled, bench, batched, first_token, mapped, to_floats
    tasks = {task.__name__: task for task in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model")
    parser.add_argument("--text")
    parser.add_argument("--out")
    parser.add_argument("--lora")
    parser.add_argument("--lora-scale", type=float, default=1)
    for name in "threads", "prompt", "generate", "after-prompt", "flash-attention", "sequences":
        parser.add_argument(f"--{name}", type=int)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
