"""Times jmodels beside llama.cpp and ik_llama.cpp, on the files from make_models.py.

Engines take turns, and a ratio is the median over rounds of our rate to the peer's in that round.
The first round tries every variant of every peer. After it each peer keeps its best variant for
each test, and after --full-rounds only the leading peer stays. A peer that cannot run a file is
left out. Run nothing else meanwhile.
"""

import json
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from contenders import OURS, Case, Contender, FailedError, contenders
from make_models import RANDOM_BLOCKS

# The file, the prompt's length, and whether decode comes after that prompt.
CASES = [
    ("gemma-3-1b-shape-Q4_K_M", 512, False),
    ("gemma-3-270m-shape-Q5_K_M", 512, False),
    ("llama-3.2-1b-shape-Q4_K_M", 512, False),
    ("llama-3.2-1b-shape-Q4_0", 512, False),
    ("llama-3.2-1b-shape-Q8_0", 512, False),
    ("llama-3.2-1b-shape-IQ4_XS", 512, False),
    ("qwen3-0.6b-shape-Q4_K_M", 512, False),
    ("qwen3.5-0.8b-shape-Q4_K_M", 512, False),
    ("qwen3moe-1.4b-shape-Q4_K_M", 512, False),
    ("gemma-4-e2b-shape-Q4_K_M", 512, False),
    ("smollm2-1.7b-Q4_K_M", 512, False),
    ("smollm2-135m-Q8_0", 512, False),
    ("smollm2-135m-Q4_K_M", 4096, True),
    ("granite-4-h-20-layers-shape-Q4_K_M", 256, False),
    ("glm-4.7-flash-6-layers-shape-Q4_K_M", 256, False),
    ("glm-4.7-flash-6-layers-shape-Q4_K_M", 2048, True),
    *((name, 256, False) for name in RANDOM_BLOCKS),
]

Samples = dict[Contender, list[float]]


def compete(
    case: Case, everyone: list[Contender], rounds: int, full_rounds: int
) -> list[dict[str, Any]]:
    samples: list[Samples] = [defaultdict(list), defaultdict(list)]
    for done in range(rounds):
        playing = [
            _still_playing(by_test, done < full_rounds) if done else everyone for by_test in samples
        ]
        for contender in everyone[:: -1 if done % 2 else 1]:
            if tests := {test for test, players in enumerate(playing) if contender in players}:
                try:
                    for test, rate in contender.measure(case, tests).items():
                        samples[test][contender].append(rate)
                except FailedError as error:
                    if done or contender.engine == OURS:
                        raise click.ClickException(str(error)) from None
    return [
        _summary(case, name, by_test) for name, by_test in zip(case.tests, samples, strict=True)
    ]


def _ratio(samples: Samples, peer: Contender) -> float:
    ours = next(rates for contender, rates in samples.items() if contender.engine == OURS)
    return statistics.median(a / b for a, b in zip(ours, samples[peer], strict=False))


def _best_of_each_peer(samples: Samples) -> list[Contender]:
    """The leader first."""
    best: dict[str, Contender] = {}
    for contender in sorted(samples, key=lambda c: -samples[c][0]):
        best.setdefault(contender.engine, contender)
    del best[OURS]
    return sorted(best.values(), key=lambda peer: (-len(samples[peer]), _ratio(samples, peer)))


def _still_playing(samples: Samples, with_every_peer: bool) -> list[Contender]:
    peers = _best_of_each_peer(samples)[: None if with_every_peer else 1]
    return [contender for contender in samples if contender.engine == OURS] + peers


def _summary(case: Case, test: str, samples: Samples) -> dict[str, Any]:
    peers = _best_of_each_peer(samples)
    return {
        "file": case.file.stem,
        "test": test,
        "samples": {f"{c.engine} {c.variant}".strip(): rates for c, rates in samples.items()},
        "peers": {p.engine: {"variant": p.variant, "ratio": _ratio(samples, p)} for p in peers},
        "ratio": min(_ratio(samples, peer) for peer in peers),
    }


def _line(result: dict[str, Any], engines: list[str]) -> str:
    cells = [result["file"], result["test"], f"{statistics.median(result['samples'][OURS]):.1f}"]
    for engine in engines:
        if not (peer := result["peers"].get(engine)):
            cells += ["", ""]
            continue
        rate = statistics.median(result["samples"][f"{engine} {peer['variant']}"])
        cells += [f"{rate:.1f} (`{peer['variant']}`)", f"{peer['ratio']:.2f}"]
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.argument("models", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--llama-cpp-python", help="A Python that has llama-cpp-python, compiled here.")
@click.option("--ik-bench", help="ik_llama.cpp's llama-bench.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--full-rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--decode", type=click.IntRange(1), default=128, show_default=True, help="Tokens.")
@click.option("--threads", type=click.IntRange(1), default=2, show_default=True)
@click.option("--only", default="", help="Only the files whose names match this pattern.")
@click.option("--save", type=click.Path(path_type=Path), help="Keep every sample here, as JSON.")
def main(
    models: Path,
    llama_cpp_python: str | None,
    ik_bench: str | None,
    rounds: int,
    full_rounds: int,
    decode: int,
    threads: int,
    only: str,
    save: Path | None,
) -> None:
    everyone = contenders(llama_cpp_python, ik_bench)
    engines = sorted({contender.engine for contender in everyone} - {OURS})
    if not engines:
        raise click.UsageError("give --llama-cpp-python, --ik-bench or both")
    click.echo(
        f"| File | Test | {OURS} | {' | '.join(f'{engine} | Ratio' for engine in engines)} |"
    )
    click.echo("|---|---" + "|---:" * (1 + 2 * len(engines)) + "|")
    results = []
    for name, prompt, after in CASES:
        if re.search(only, name):
            for result in compete(
                Case(models / f"{name}.gguf", prompt, after, threads, decode),
                everyone,
                rounds,
                full_rounds,
            ):
                click.echo(_line(result, engines))
                results.append(result)
            if save:
                save.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
