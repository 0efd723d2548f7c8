"""Measures the sketch: how often it is right, and what it gains. Run nothing else meanwhile."""

import json
import shlex
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from contenders import Case, Contender, contenders
from jmodels_cli.chat.templates import Chat
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.program import HEAD_INPUT
from jmodels_cli.engine.sketch import Sketch
from jmodels_cli.generation.drafters import shortlist_panels
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.loop import Generation
from jmodels_cli.generation.sampling import Sampler
from jmodels_cli.system.resources import default_threads

PROMPTS = {
    "English": "Tell me about the history of Rome.",
    "Python": "Write a Python class for a bank account, with comments.",
    "French": "Raconte-moi l'histoire de la ville de Paris, en français.",
    "German": "Erkläre mir auf Deutsch, wie ein Verbrennungsmotor funktioniert.",
    "Spanish": "Cuéntame en español una historia sobre un faro y su guardián.",
    "Russian": "Расскажи по-русски об истории города Москвы.",  # noqa: RUF001
    "Chinese": "请用中文介绍一下长城的历史。",
}
SAMPLERS = {"greedy": Sampler(), "top-k": Sampler(temp=0.7, top_k=40), "temp": Sampler(temp=0.7)}
CASES = {
    "default": [],
    "top-k": ["--temp", "0.7", "--top-k", "40", "--seed", "1"],
    "temp": ["--temp", "1", "--seed", "1"],
}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("files", nargs=-1, required=True)
@click.option("--tokens", default=96, show_default=True, help="Of each answer.")
def hits(files: tuple[str, ...], tokens: int) -> None:
    """Prints how often the shortlist gives the real head's token, along sampled answers."""
    click.echo(f"| File | Sampler | {' | '.join(PROMPTS)} | All |")
    click.echo("|---|---|" + "--:|" * (len(PROMPTS) + 1))
    for file in files:
        with closing(LoadedModel.load(file, LoadOptions(speculate=False))) as model:
            sketch = Sketch.of(model.generator.program, len(model.tokenizer.vocabulary))
            if not (sketch and sketch.make()):
                raise click.ClickException(f"{file} gets no sketch")
            rates = [_hit_rates(model, sketch, prompt, tokens) for prompt in PROMPTS.values()]
        for name, row in zip(SAMPLERS, zip(*rates, strict=True), strict=True):
            cells = " | ".join(f"{rate:.3f}" for rate in (*row, statistics.mean(row)))
            click.echo(f"| {Path(file).stem} | {name} | {cells} |")


def _hit_rates(model: LoadedModel, sketch: Sketch, text: str, count: int) -> list[float]:
    prompt = model.plain_prompt(text)
    if model.chat_format.available:
        prompt = model.chat_format.encode(Chat([{"role": "user", "content": text}]))
    # A greedy answer of a small model would loop.
    options: Any = {"max_tokens": count, "ignore_eos": True, "temp": 0.7, "top_k": 40, "seed": 1}
    tokens = prompt.tokens + Generation(model, prompt, options).result().token_ids

    program = model.generator.program
    sequence = Sequence(program.graph.cache)
    sequence.reserve(len(tokens))
    wanted = list(range(len(tokens) - count, len(tokens)))
    segment = Segment("prompt", sequence, tokens, wanted, needs_logits=False)
    kernels = model.device.kernels
    counts = dict.fromkeys(SAMPLERS, 0)
    for at, x in zip(wanted, program.run([segment])[HEAD_INPUT], strict=True):
        [logits] = sketch.logits([x])
        history = tokens[: at + 1]
        for name, sampler in SAMPLERS.items():
            found = sketch.shortlist(x, shortlist_panels(sketch, sampler))
            guess = found and sampler.pick(kernels, found.logits, history, found.tokens)
            counts[name] += guess == sampler.pick(kernels, logits, history)
    return [hits / count for hits in counts.values()]


@main.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--against", help="Another jmodels command. Default: this one, with --no-speculate.")
@click.option("--case", type=click.Choice(list(CASES)), default="default", show_default=True)
@click.option("--isa", default="auto", show_default=True)
@click.option("--ik-bench", help="ik_llama.cpp's llama-bench, which keeps its better variant.")
@click.option("--llama-cpp-python", help="A Python that has that package.")
@click.option("--tokens", default=192, show_default=True)
@click.option("--rounds", default=5, show_default=True)
def speed(
    files: tuple[Path, ...],
    against: str | None,
    case: str,
    isa: str,
    ik_bench: str | None,
    llama_cpp_python: str | None,
    tokens: int,
    rounds: int,
) -> None:
    """Prints the decode rate of `jmodels run`, a process for each answer, in alternating rounds."""
    ours = [sys.executable, "-m", "jmodels_cli", "run"]
    other = [*shlex.split(against), "run"] if against else [*ours, "--no-speculate"]
    for file in files:
        # A penalty keeps random weights from repeating themselves, which lookup would profit from.
        options = [str(file), PROMPTS["English"], "-n", str(tokens), "--isa", isa, *CASES[case]]
        options += ["--repeat-penalty", "2"] if "shape" in file.name and case == "default" else []
        peers = contenders(llama_cpp_python, ik_bench)[1:]
        test = Case(file, 0, False, default_threads(), tokens)
        results: dict[str, list[Any]] = {"ours": [], "other": []}
        peer_rates: dict[Contender, list[float]] = {peer: [] for peer in peers}
        for turn in range(rounds):
            for name, command in [("ours", ours), ("other", other)][:: -1 if turn % 2 else 1]:
                results[name].append(_run([*command, *options]))
            for peer, rates in peer_rates.items():
                rates.append(peer.measure(test, {1})[1])
            best = {peer.engine: peer for peer in sorted(peer_rates, key=peer_rates.__getitem__)}
            peer_rates = {peer: peer_rates[peer] for peer in best.values()}
        assert len({result["text_sha256"] for side in results.values() for result in side}) == 1
        _report(file, results, peer_rates)


def _report(
    file: Path, results: dict[str, list[Any]], peer_rates: dict[Contender, list[float]]
) -> None:
    ours, others = ([run["decode_tokens_per_s"] for run in side] for side in results.values())
    cells = [file.stem, f"{statistics.median(ours):.1f}", _compared(ours, others)]
    cells += [f"{peer.engine} {_compared(ours, rates)}" for peer, rates in peer_rates.items()]
    last = results["ours"][-1]
    cells.append(f"{last['sketch_acceptance_rate'] or 0:.0%} of {last['sketched_tokens']} sketched")
    cells.append(f"{last['drafted_tokens']} drafted")
    click.echo(f"| {' | '.join(cells)} |")


def _run(command: list[str]) -> Any:
    command = [*command, "--ignore-eos", "--no-prompt-cache", "--json", "-q"]
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))


def _compared(ours: list[float], theirs: list[float]) -> str:
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    return f"{statistics.median(theirs):.1f} | {ratio:.2f}"


if __name__ == "__main__":
    main()
