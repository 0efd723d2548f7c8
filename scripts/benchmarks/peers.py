"""Prefill and decode beside ik_llama.cpp and llama.cpp. Every turn is a process of its own.

The first round tries both variants of each peer, and keeps the better for each test. A peer that
cannot run a file is left out.
"""

import json
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from measuring import JMODELS, PEER_SCRIPT, THREADS, Setup, markdown, median_ratio

ROUNDS = 5
DECODE_TOKENS = 64
OURS = "jmodels"
IK = "ik_llama.cpp"
LLAMA_CPP = "llama.cpp"
PREFILL, DECODE = TESTS = 0, 1

Rates = dict[int, float]  # Tokens/s, by test.


class Contest(TypedDict):
    file: str
    test: str
    variants: dict[str, int]
    rates: dict[str, list[float]]  # Each engine has one for each round.


@dataclass(frozen=True)
class Case:
    name: str
    prompt: int = 512
    depth: int = 0  # Decode follows so many tokens: none, or the prompt.

    def compete(self, setup: Setup) -> list[Contest]:
        file = setup.model(self.name)
        names = f"pp{self.prompt}", f"tg{DECODE_TOKENS}" + f" @ d{self.depth}" * bool(self.depth)
        contests = [Contest(file=self.name, test=name, variants={}, rates={}) for name in names]
        for engine, measure in ENGINES.items():
            variants = [0] if engine == OURS else [0, 1]
            try:
                trials = [measure(setup, self, file, variant, {*TESTS}) for variant in variants]
            except subprocess.CalledProcessError:
                if engine == OURS:
                    raise
                continue
            for test, contest in enumerate(contests):
                rate, variant = max((trial[test], at) for at, trial in enumerate(trials))
                contest["variants"][engine] = variant
                contest["rates"][engine] = [rate]
        for turn in range(1, ROUNDS):
            for engine in [*contests[0]["rates"]][:: -1 if turn % 2 else 1]:
                for variant in {contest["variants"][engine] for contest in contests}:
                    tests = {
                        test for test in TESTS if contests[test]["variants"][engine] == variant
                    }
                    rates = ENGINES[engine](setup, self, file, variant, tests)
                    for test in tests:
                        contests[test]["rates"][engine].append(rates[test])
        return contests


CASES = [
    Case("gemma-3-270m-shape-Q5_K_M"),
    Case("gemma-3-1b-shape-Q4_K_M"),
    Case("llama-3.2-1b-shape-Q4_K_M"),
    Case("llama-3.2-1b-shape-Q4_0"),
    Case("llama-3.2-1b-shape-Q8_0"),
    Case("qwen3.5-0.8b-shape-Q4_K_M"),
    Case("qwen3moe-1.4b-shape-Q4_K_M"),
    Case("glm-4.7-flash-6-layers-shape-Q4_K_M", 256),
    Case("llama-8-layers-shape-IQ2_XXS", 256),
    Case("bonsai-4-layers-shape-Q2_0", 128),
    Case("smollm2-135m-Q4_K_M", 4096, 4096),
]


def lead(contest: Contest, peer: str) -> float:
    return median_ratio(contest["rates"][OURS], contest["rates"][peer])


def table(contests: list[Contest]) -> str:
    def row(contest: Contest) -> list[str]:
        rates = {engine: statistics.median(found) for engine, found in contest["rates"].items()}
        cells = [contest["file"], contest["test"], f"{rates[OURS]:.1f}"]
        for peer in IK, LLAMA_CPP:
            cells += (
                [f"{rates[peer]:.1f}", f"{lead(contest, peer):.2f}"] if peer in rates else ["", ""]
            )
        return cells

    return markdown(["File", "Test", OURS, IK, "Ratio", LLAMA_CPP, "Ratio"], map(row, contests), 2)


def summary(contests: list[Contest]) -> str:
    def span(test: int, peer: str) -> str:
        leads = [lead(each, peer) for each in contests[test::2] if peer in each["rates"]]
        return f"{statistics.median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f})"

    rows = (
        [name, span(test, IK), span(test, LLAMA_CPP)]
        for test, name in enumerate(["Prefill", "Decode"])
    )
    return markdown(["Times as fast, median and range", f"Over {IK}", f"Over {LLAMA_CPP}"], rows)


def _jmodels(setup: Setup, case: Case, file: Path, variant: int, tests: set[int]) -> Rates:
    command = *JMODELS, "bench", file, "-t", THREADS, "-r", 1, "-o", "json"
    options = ["-p", case.prompt, "-n", 0], ["-p", 0, "-n", DECODE_TOKENS, "-d", case.depth]
    return {test: _json(*command, *options[test])[0]["avg_ts"] for test in tests}


def _ik(setup: Setup, case: Case, file: Path, repacks: int, tests: set[int]) -> Rates:
    command = [setup.ik_bench, "-m", file, "-t", THREADS, "-r", 1, "-rtr", repacks, "-o", "json"]
    command += ["-p", case.prompt if PREFILL in tests else 0]
    if case.depth and DECODE in tests:
        command += ["-n", 0, "-gp", f"{case.depth},{DECODE_TOKENS}"]
    else:
        command += ["-n", DECODE_TOKENS if DECODE in tests else 0]
    return {DECODE if row["n_gen"] else PREFILL: row["avg_ts"] for row in _json(*command)}


def _llama_cpp(setup: Setup, case: Case, file: Path, flash: int, tests: set[int]) -> Rates:
    rates = _json(
        *(setup.llama_cpp_python, PEER_SCRIPT, "bench", file, "--threads", THREADS),
        *("--prompt", case.prompt if PREFILL in tests else case.depth),
        *("--generate", DECODE_TOKENS if DECODE in tests else 0),
        *("--after-prompt", int(bool(case.depth)), "--flash-attention", flash),
    )
    return dict(enumerate(rates))


def _json(*command: object) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return json.loads(done.stdout)


ENGINES: dict[str, Callable[[Setup, Case, Path, int, set[int]], Rates]] = {
    OURS: _jmodels,
    IK: _ik,
    LLAMA_CPP: _llama_cpp,
}
