"""Times tests under several numerics and settings, and gives rows as llama-bench does."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gguf import LlamaFileType

from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.device import Device, Settings
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import read_rate
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.generator import Generator
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import ModelWeights
from jmodels_cli.generation.scheduler import Request
from jmodels_cli.measure import fixed_tokens
from jmodels_cli.measure.describe import parameter_count
from jmodels_cli.reporting import progress

WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Test:
    """One of llama-bench's tests: a prompt in batches, or else single tokens."""

    n_prompt: int
    n_gen: int
    n_depth: int = 0
    n_parallel: int = 1  # This many sequences decode together.

    @property
    def length(self) -> int:
        return self.n_depth + self.n_prompt + self.n_gen

    @property
    def name(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        name += f" x{self.n_parallel}" if self.n_parallel > 1 else ""
        return name + (f" @ d{self.n_depth}" if self.n_depth else "")


class Trial:
    """A test that is warmed up, and can be timed again and again."""

    def __init__(self, model: Generator, test: Test, profile: bool) -> None:
        self.model = model
        self.test = test
        self._graph = model.program.graph
        self.rates: list[float] = []  # These are in tokens per second.
        self._nanoseconds = np.zeros(len(self._graph.ops), np.int64) if profile else None
        self._seconds = 0.0
        tokens = fixed_tokens(test.length, self._graph.token_limit)
        self._tokens = tokens[test.n_depth :]
        self._context = Sequence(model.kv_layout)
        if test.n_depth:
            self._run([self._context], [tokens[: test.n_depth]], "prompt")
        self._time(self._tokens[: WARM_UP_TOKENS if test.n_prompt else 1])

    def sample(self) -> None:
        self.model.program.profile = self._nanoseconds
        seconds = self._time(self._tokens)
        self.model.program.profile = None
        self._seconds += seconds
        self.rates.append(len(self._tokens) * self.test.n_parallel / seconds)

    def profile(self) -> dict[str, float]:
        """Returns the milliseconds per token of each operation, longest first."""
        assert self._nanoseconds is not None
        seconds: dict[str, float] = {"python": self._seconds - self._nanoseconds.sum() / 1e9}
        for op, nanoseconds in zip(self._graph.ops, self._nanoseconds.tolist(), strict=True):
            name = self._graph.labels[op]
            seconds[name] = seconds.get(name, 0) + nanoseconds / 1e9
        tokens = len(self.rates) * len(self._tokens) * self.test.n_parallel
        return {
            name: 1e3 * seconds[name] / tokens
            for name in sorted(seconds, key=lambda n: -seconds[n])
        }

    def bytes_per_token(self) -> float:
        """Adds up the weights, keys and values that decode must read."""
        graph = self._graph
        test = self.test
        positions = range(test.n_depth, test.length)
        cache = sum(map(graph.cache.bytes_seen, positions)) / len(positions)
        return graph.multiplied_bytes() / test.n_parallel + cache

    def _time(self, tokens: list[int]) -> float:
        sequences = [self._context.fork() for _ in range(self.test.n_parallel)]
        start = time.perf_counter()
        if self.test.n_prompt:
            self._run(sequences, [tokens], "prompt")
        else:
            self._run(sequences, [[token] for token in tokens], "token")
        return time.perf_counter() - start

    def _run(
        self, sequences: list[Sequence], steps: list[list[int]], kind: Literal["prompt", "token"]
    ) -> None:
        """Runs each step's tokens for all the sequences, through the scheduler as `run` does."""
        request = Request(sequences[0], self.test.length)
        scheduler = self.model.scheduler
        try:
            for tokens in steps:
                segments = [Segment(kind, s, tokens, [len(tokens) - 1]) for s in sequences]
                if len(segments) == 1:
                    scheduler.run(request, *segments)
                else:
                    scheduler.run_together(segments)
        finally:
            scheduler.release(request)


Row = dict[str, Any]


def bench(
    file: GGUFFile,
    tests: list[Test],
    choices: list[LoadOptions],
    variants: list[Settings],
    repetitions: int,
    profile: bool = False,
) -> Iterator[Row]:
    """Within a test, the variants take turns, so that a noisy machine treats them alike."""
    if max(test.n_parallel for test in tests) > min(variant.batch_size for variant in variants):
        raise JModelsError("--parallel must not be larger than --batch-size")
    length = max(test.length for test in tests)
    machine_rate = cache(read_rate)
    with ExitStack() as stack:
        devices = [stack.enter_context(closing(Device(settings))) for settings in variants]
        loaded = [
            ModelWeights.load(file, options, devices[0], needs_tokens=length) for options in choices
        ]
        models = {
            Generator(weights.program(device)): weights.network.numerics
            for weights in loaded
            for device in devices
        }
        facts: Row = {
            "model_filename": str(file.path),
            "model_type": loaded[0].network.architecture,
            "model_size": file.size,
            "model_n_params": parameter_count(file),
        }
        for test in tests:
            with progress(test.name, repetitions * len(models), "run") as advance:
                trials = [Trial(model, test, profile) for model in models]
                for trial in trials * repetitions:
                    trial.sample()
                    advance(1)
            for trial in trials:
                numerics = models[trial.model]
                row: Row = {**facts, "policy": numerics.policy, **_rates(trial, trials[0])}
                if test.n_gen:
                    limit = machine_rate(trial.model.device.settings.decode_threads) / 1e9
                    reached = row["avg_ts"] * trial.bytes_per_token() / 1e9
                    row |= {
                        "gb_per_s": reached,
                        "read_gb_per_s": limit,
                        "read_share": reached / limit,
                    }
                if profile:
                    row["profile_ms"] = trial.profile()
                yield row | {"kv_type": numerics.kv_type}


def names_of(model: str, file: GGUFFile) -> Row:
    """A file that does not declare its quantization goes by the type that takes the most bytes."""
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.size
    [(quantization, _)] = sizes.most_common(1) or [("", 0)]
    with suppress(JModelsError, ValueError):
        declared = LlamaFileType(file.metadata.integer("general.file_type", least=0))
        quantization = declared.name.partition("_")[2].removesuffix("_MOE") or quantization
    name = Path(model).name.partition(":")[0].removesuffix(".gguf")
    return {"model_name": name or file.path.stem, "model_quantization": quantization}


def _rates(trial: Trial, baseline: Trial) -> Row:
    settings = trial.model.device.settings
    rates = trial.rates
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
