"""Prints how often the sketch's shortlist gives the real head's token, along sampled answers."""

import statistics
from contextlib import closing
from pathlib import Path
from typing import Any

import click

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


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True)
@click.option("--tokens", default=96, show_default=True, help="Of each answer.")
def main(files: tuple[str, ...], tokens: int) -> None:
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


if __name__ == "__main__":
    main()
