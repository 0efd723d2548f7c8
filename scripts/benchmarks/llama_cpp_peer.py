"""llama.cpp's side of our comparisons. Run it with a Python that has llama-cpp-python."""

import argparse
import json
import time

import llama_cpp
import numpy as np
from llama_cpp import Llama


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
    count = arguments.sequences
    model = Llama(arguments.model, verbose=False)
    settings = llama_cpp.llama_context_default_params()
    settings.n_seq_max = count
    settings.n_ctx = count * (arguments.generate + 1)
    settings.n_threads = settings.n_threads_batch = arguments.threads
    context = llama_cpp.llama_init_from_model(model.model, settings)
    batch = llama_cpp.llama_batch_init(count, 0, 1)
    batch.n_tokens = count
    ends = []
    for position in range(arguments.generate + 1):  # the first faults the weights in
        for row in range(count):
            batch.token[row] = 300 + row
            batch.pos[row] = position
            batch.logits[row] = True
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = row
        assert llama_cpp.llama_decode(context, batch) == 0
        ends.append(time.perf_counter())
    print(count * arguments.generate / (ends[-1] - ends[0]))


def first_token(arguments: argparse.Namespace) -> None:
    threads = arguments.threads
    model = Llama(arguments.model, n_threads=threads, n_threads_batch=threads, verbose=False)
    print(next(model.generate(model.tokenize(arguments.text.encode()), temp=0)), flush=True)


def main() -> None:
    functions = bench, batched, first_token
    tasks = {task.__name__: task for task in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model")
    parser.add_argument("--text")
    for name in "threads", "prompt", "generate", "after-prompt", "flash-attention", "sequences":
        parser.add_argument(f"--{name}", type=int)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)


if __name__ == "__main__":
    main()
