"""Times tests under several policies and settings, and gives rows as llama-bench does."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

from jmodels_cli.engine.bandwidth import read_rate
from jmodels_cli.engine.runner import Runner
from jmodels_cli.engine.settings import Settings
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.measure.describe import parameter_count
from jmodels_cli.measure.trial import Test, Trial
from jmodels_cli.measure.workload import load_network
from jmodels_cli.reporting import progress

Row = dict[str, Any]


def bench(
    file: GGUFFile,
    tests: list[Test],
    policies: list[str],
    variants: list[Settings],
    repetitions: int,
    ctx_size: int | None = None,
    profile: bool = False,
) -> Iterator[Row]:
    """Within a test, the variants take turns, so that a noisy machine treats them alike."""
    if max(test.n_parallel for test in tests) > min(variant.batch_size for variant in variants):
        raise JModelsError("--parallel must not be larger than --batch-size")
    length = max(test.length for test in tests)
    networks = {p: load_network(file, p, variants[0].threads, length, ctx_size) for p in policies}
    model: Row = {
        "model_filename": str(file.path),
        "model_type": networks[policies[0]].architecture,
        "model_size": file.size,
        "model_n_params": parameter_count(file),
    }
    machine_rate = cache(read_rate)
    with ExitStack() as stack:
        runners = [
            (policy, stack.enter_context(closing(Runner(network.graph, settings))))
            for policy, network in networks.items()
            for settings in variants
        ]
        for test in tests:
            with progress(test.name, repetitions * len(runners), "run") as advance:
                trials = [(policy, Trial(runner, test, profile)) for policy, runner in runners]
                for _, trial in trials * repetitions:
                    trial.sample()
                    advance(1)
            for policy, trial in trials:
                row: Row = model | {"policy": policy} | _rates(trial, baseline=trials[0][1])
                if test.n_gen:
                    limit = machine_rate(trial.runner.settings.decode_threads) / 1e9
                    reached = row["avg_ts"] * trial.bytes_per_token() / 1e9
                    row |= {
                        "gb_per_s": reached,
                        "read_gb_per_s": limit,
                        "read_share": reached / limit,
                    }
                yield row | ({"profile_ms": trial.profile()} if profile else {})


def _rates(trial: Trial, baseline: Trial) -> Row:
    settings, rates = trial.runner.settings, trial.rates
    return {
        "isa": settings.isa,
        "n_threads": settings.decode_threads if trial.test.n_gen else settings.threads,
        "n_batch": settings.batch_size,
        **vars(trial.test),
        "test": trial.test.name,
        "avg_ts": statistics.mean(rates),
        "stddev_ts": statistics.stdev(rates) if len(rates) > 1 else 0.0,
        "samples_ts": rates,
        "ratio": statistics.median(a / b for a, b in zip(rates, baseline.rates, strict=True)),
        **dict.fromkeys(("gb_per_s", "read_gb_per_s", "read_share")),
    }
