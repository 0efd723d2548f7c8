"""A trial of a schema's grammar. One that this process survives is safe for its parent to compile,
and from there on llguidance limits the work for each token itself."""

import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

# For about 300 levels of schema. The smallest stack that glibc gives a thread by default is 2 MiB.
STACK_BYTES = 1536 << 10


def run(grammar: str) -> None:
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_first_step, grammar).result()


def _first_step(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
