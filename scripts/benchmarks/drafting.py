"""Times decode with and without a draft model, beside ik_llama.cpp's speculation on the same pair.

Every variant answers the same twelve prompts in every round, and the variants take turns. A gain is
the median over the rounds of the ratio of their overall rates. Run nothing else meanwhile.
"""

import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import click

from jmodels_cli import Model
from jmodels_cli.generation.drafters import Guess, ModelDrafter
from jmodels_cli.system.resources import default_threads

PROMPTS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
    "A train travels 120 km in 90 minutes. What is its speed in km/h? Show your steps.",
    "Write a polite email that asks my landlord to repair the heating.",
    "Give me a recipe for pancakes.",
    "What were the main causes of the First World War?",
    "Compare cats and dogs as pets.",
    "Write an SQL query for the five customers with the most orders, and explain it.",
    "Plan a weekend in Rome for a family with two children.",
    "Write a poem about autumn.",
    "How does a vaccine work?",
]
GREEDY: dict[str, Any] = {"temp": 0, "top_k": 0}
SAMPLED: dict[str, Any] = {"temp": 0.7, "top_k": 40}
# Each has its sampling options, and whether the drafter's every guess is spoiled.
CASES = {
    "Greedy": (GREEDY, False),
    "`--temp 0.7 --top-k 40`": (SAMPLED, False),
    "Greedy, with a drafter that is always wrong": (GREEDY, True),
}

Rates = tuple[float, float]  # These are tokens/s without speculation, and with it.


def ours(pair: tuple[str, str], case: str, tokens: int, turn: int) -> Rates:
    """The model is loaded afresh, so the time that its controller takes to learn is counted."""
    (options, is_wrong), pick = CASES[case], ModelDrafter._pick

    def spoiled(*arguments: Any) -> Guess:
        return 0, pick(*arguments)[1]

    seconds, steps = {False: 0.0, True: 0.0}, 0
    with (
        Model.load(pair[0], draft=pair[1]) as model,
        mock.patch.object(ModelDrafter, "_pick", spoiled) if is_wrong else nullcontext(),
    ):
        for index, prompt in enumerate(PROMPTS, turn):
            chat, results = [{"role": "user", "content": prompt}], {}
            for on in (False, True)[:: -1 if index % 2 else 1]:
                stream = model.chat(chat, max_tokens=tokens, seed=1, speculate=on, **options)
                results[on] = stream.result()
            assert results[True].token_ids == results[False].token_ids
            steps += (count := len(results[True].token_ids))
            for on, result in results.items():
                seconds[on] += count / (result.decode_tokens_per_s or 1)
    return steps / seconds[False], steps / seconds[True]


def theirs(command: list[str], drafting: list[str], case: str, turn: int) -> Rates:
    options, rates = CASES[case][0], {}
    command = [*command, "--temp", str(options["temp"]), "--top-k", str(options["top_k"])]
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        prompts.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
        for on in (False, True)[:: -1 if turn % 2 else 1]:
            whole = [*command, "--prompts", str(prompts), *drafting * on]
            done = subprocess.run(whole, capture_output=True, text=True, check=True, cwd=folder)
            rates[on] = json.loads(done.stdout.splitlines()[-1])["decode_tps"]
    return rates[False], rates[True]


def cells(rounds: list[Rates]) -> str:
    if not rounds:
        return " | | "
    off, on = map(statistics.median, zip(*rounds, strict=True))
    return f"{off:.1f} | {on:.1f} | {statistics.median(b / a for a, b in rounds):.2f}"


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, resolve_path=True))
@click.argument("draft", type=click.Path(exists=True, resolve_path=True))
@click.option("--ik-spec-bench", help="ik_llama.cpp's llama-spec-bench, by its whole path.")
@click.option("--ik-spec-type", default="draft:n_max=4,p_min=0.3", show_default=True)
@click.option("--tokens", default=48, show_default=True, help="The most in each answer.")
@click.option("--rounds", default=2, show_default=True)
def main(
    model: str, draft: str, ik_spec_bench: str | None, ik_spec_type: str, tokens: int, rounds: int
) -> None:
    peer = [str(ik_spec_bench), "-m", model, "-n", str(tokens), "-c", "1024", "-rtr", "--seed", "1"]
    peer += ["--top-p", "1", "--min-p", "0", "--jinja", "--output-format", "jsonl"]
    peer += ["-t", str(default_threads())]
    samples: defaultdict[tuple[str, bool], list[Rates]] = defaultdict(list)
    for turn in range(rounds):
        for case, (_, is_wrong) in CASES.items():
            samples[case, True].append(ours((model, draft), case, tokens, turn))
            if ik_spec_bench and not is_wrong:
                drafting = ["-md", draft, "--spec-type", ik_spec_type]
                samples[case, False].append(theirs(peer, drafting, case, turn))
        click.echo(f"after round {turn + 1}: {dict(samples)}", err=True)
    click.echo("| Case | jmodels, off | On | Gain | ik_llama.cpp, off | On | Gain |")
    click.echo("|---" + "|---:" * 6 + "|")
    for case in CASES:
        click.echo(f"| {case} | {cells(samples[case, True])} | {cells(samples[case, False])} |")


if __name__ == "__main__":
    main()
