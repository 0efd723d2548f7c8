"""How fast this machine reads memory, which is the limit of decode."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jmodels_cli.engine.native import allocate, lib, pointer

# Larger than any last-level cache that a process is likely to have to itself.
BUFFER_BYTES = 512 << 20
PASSES = 5


def read_rate(threads: int) -> float:
    """In bytes per second: the best of a few passes."""
    memory = allocate(BUFFER_BYTES)
    memory[::4096] = 1  # pages that were never written all share one frame
    shares = np.array_split(memory, threads)
    seconds = []
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(PASSES):
            start = time.perf_counter()
            list(
                executor.map(
                    lambda share: lib.jm_read_memory(pointer(share, "uint8_t"), len(share)), shares
                )
            )
            seconds.append(time.perf_counter() - start)
    return BUFFER_BYTES / min(seconds)
