"""llama.cpp's side of our comparisons. Run it with a Python that has llama-cpp-python."""

import argparse
import json
import sys
import time

import numpy as np
from llama_cpp import Llama


def logits(arguments: argparse.Namespace) -> None:
    """Reads token ids as JSON, and writes each one's logits as float32."""
    tokens = json.load(sys.stdin)
    model = Llama(arguments.model, n_ctx=len(tokens) + 1, logits_all=True, verbose=False)
    model.eval(tokens)
    sys.stdout.buffer.write(model.scores[: len(tokens)].astype(np.float32).tobytes())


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


def first_token(arguments: argparse.Namespace) -> None:
    threads = arguments.threads
    model = Llama(arguments.model, n_threads=threads, n_threads_batch=threads, verbose=False)
    print(next(model.generate(model.tokenize(arguments.text.encode()), temp=0)), flush=True)


def main() -> None:
    tasks = {task.__name__: task for task in (logits, bench, first_token)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model")
    parser.add_argument("--text")
    for name in "threads", "prompt", "generate", "after-prompt", "flash-attention":
        parser.add_argument(f"--{name}", type=int)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
