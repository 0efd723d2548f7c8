"""Checks the promise: one hash of the logits, however they are computed."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.engine.runner import Runner
from jmodels_cli.engine.settings import Settings
from jmodels_cli.measure.workload import fixed_tokens


@dataclass(frozen=True)
class Run:
    isa: str
    threads: int
    batch_size: int
    logits_sha256: str


def variations(chosen: Settings, isas: list[str]) -> list[Settings]:
    """Every instruction set as chosen, and the chosen one on other threads and batches. Batches
    of 1, 3 and 13 reach the one-token kernels, the few-token ones, and ragged tiles."""
    others = [
        Settings(chosen.isa, threads, threads, batch)
        for threads, batch in ((1, 1), (2, 3), (3, 13))
    ]
    return list(dict.fromkeys([chosen, *others, *(replace(chosen, isa=isa) for isa in isas)]))


def verify(
    network: Network, variants: list[Settings], prompt_tokens: int, decode_tokens: int
) -> Iterator[Run]:
    """Hashes the logits of each prompt token, and then of each greedy step."""
    prompt = fixed_tokens(prompt_tokens, network.vocabulary_size)
    for settings in variants:
        digest = hashlib.sha256()
        with closing(Runner(network.graph, settings)) as runner:
            sequence, tokens = runner.new_sequence(), prompt
            for _ in range(1 + decode_tokens):
                for logits in runner.feed(sequence, tokens, list(range(len(tokens)))):
                    digest.update(logits.astype("<f4", copy=False).tobytes())
                tokens = [int(logits[-1].argmax())]
        yield Run(settings.isa, settings.threads, settings.batch_size, digest.hexdigest())
