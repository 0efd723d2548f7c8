"""Times the prompt cache, speculation and sampling. Variants take turns; figures are medians."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from jmodels_cli import Model
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.generation.sampling import Sampler

DOCUMENT_TOKENS = 2000
PASSAGE = (
    "The harbour town woke early on market days. Fishermen carried their crates up the stone "
    "steps while the baker on the corner opened her shutters and set out the first warm loaves. "
    "By seven the square was full of voices, and the smell of coffee drifted between the stalls. "
    "Children ran along the sea wall, counting the boats that had come in overnight. An old man "
    "sold maps of islands that nobody had visited for years, and he had a story for each of them."
    " When the church bell rang at noon, the traders packed away what was left, swept the "
    "cobbles, and went down to the quay to eat their lunch in the sun. In the afternoon the wind "
    "turned, the gulls came back to the roofs, and the town grew quiet again until the evening "
    "ferry arrived from the mainland."
)
CODE = Path(__file__).with_name("reference.py")
SAMPLERS: dict[str, dict[str, Any]] = {
    "Greedy": {},
    "`--temp 0.8`": {"temp": 0.8},
    "`--temp 0.8 --top-k 40 --top-p 0.95`": {"temp": 0.8, "top_k": 40, "top_p": 0.95},
    "`--temp 0.8 --top-p 0.95 --min-p 0.01`": {"temp": 0.8, "top_p": 0.95, "min_p": 0.01},
}

rounds_option = click.option("--rounds", default=5, show_default=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model")
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@rounds_option
def cache(model: str, text: Path, rounds: int) -> None:
    """Seconds from the start of `jmodels run` to its first token, for questions about a text."""
    with Model.load(model) as loaded:
        document = loaded.detokenize(
            loaded.tokenize(text.read_text("utf-8")[:20000])[:DOCUMENT_TOKENS]
        )

    def run(folder: str, *arguments: str) -> tuple[float, dict[str, Any]]:
        command = [sys.executable, "-m", "jmodels_cli", "run", model, "-n", "1", "-q", "--json"]
        environment, start = os.environ | {"JMODELS_CACHE_DIR": folder}, time.perf_counter()
        output = subprocess.check_output(
            [*command, *arguments], input=document.encode(), env=environment
        )
        return time.perf_counter() - start, json.loads(output)

    samples = []
    for done in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            variants = {"off": ["--no-prompt-cache"], "miss": []}
            order = list(variants)[:: -1 if done % 2 else 1]
            first = {name: run(folder, "Who is this about?", *variants[name])[0] for name in order}
            hit, report = run(folder, "When did it happen?")
            samples.append((first["off"], first["miss"] / first["off"], hit, first["off"] / hit))
    off, miss, hit, gain = np.median(samples, axis=0)
    click.echo("| File | Cached tokens | No cache | A miss | A hit |\n|---|---:|---:|---:|---:|")
    cached = f"{report['cached_tokens']} of {report['prompt_tokens']}"
    cells = (
        Path(model).stem,
        cached,
        f"{off:.1f} s",
        f"{miss - 1:+.1%}",
        f"{hit:.1f} s, {gain:.1f} x",
    )
    click.echo(f"| {' | '.join(cells)} |")


@main.command()
@click.argument("model")
@rounds_option
def speculation(model: str, rounds: int) -> None:
    """Decode with and without drafts. MODEL needs real weights."""
    code = CODE.read_text("utf-8")
    prose = {"max_tokens": 200, "ignore_eos": True}
    tasks: dict[str, tuple[str, dict[str, Any]]] = {
        "Copying prose": (
            f"{PASSAGE}\n\nThe same text again:\n\n{PASSAGE[:30]}",
            {"max_tokens": 150},
        ),
        "Copying code": (f"{code}\n# The same file again:\n{code[:40]}", {"max_tokens": 300}),
        "Free prose, greedy": ("Why the sky is blue, in simple words.", prose),
        "Free prose, sampled": (f"{PASSAGE} The next morning", prose | {"temp": 0.8, "seed": 1}),
    }
    click.echo(
        "| Task | Drafted | Accepted | Off, tokens/s | On | Ratio |\n|---" + "|---:" * 5 + "|"
    )
    with Model.load(model) as loaded:
        for name, (prompt, options) in tasks.items():
            rates: dict[bool, list[float]] = {False: [], True: []}
            for done in range(rounds):
                runs = {
                    on: loaded.generate(prompt, speculate=on, **options).result()
                    for on in (False, True)[:: -1 if done % 2 else 1]
                }
                assert runs[True].token_ids == runs[False].token_ids
                for on, result in runs.items():
                    rates[on].append(result.decode_tokens_per_s or 0)
            ratio = np.median(np.divide(rates[True], rates[False]))
            drafts = f"{runs[True].drafted_tokens} | {runs[True].acceptance_rate or 0:.0%}"
            speeds = " | ".join(f"{statistics.median(rates[on]):.1f}" for on in rates)
            click.echo(f"| {name} | {drafts} | {speeds} | {ratio:.2f} |")


@main.command()
@click.argument("model")
def sampling(model: str) -> None:
    """The time to pick a token, beside that of a decode step."""
    with Model.load(model) as loaded:
        options: dict[str, Any] = {"max_tokens": 64, "ignore_eos": True, "speculate": False}
        result = loaded.generate("the", **options).result()
        rows, step = loaded.logits(result.token_ids), 1 / (result.decode_tokens_per_s or 1)
    click.echo(f"| Sampler, over {rows.shape[1]} tokens | Time | Of a step |\n|---|---:|---:|")
    for name, settings in SAMPLERS.items():
        seconds = []
        for row in rows:
            start = time.perf_counter()
            Sampler(**settings).pick(KERNELS[result.isa], row, [])
            seconds.append(time.perf_counter() - start)
        median = statistics.median(seconds)
        click.echo(f"| {name} | {1e3 * median:.2f} ms | {median / step:.1%} |")


if __name__ == "__main__":
    main()
