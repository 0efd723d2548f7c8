import json
from contextlib import closing
from dataclasses import asdict
from typing import Any

import click

from jmodels_cli.commands.helpers.options import (
    compute_options,
    json_option,
    load_options,
    model_argument,
)
from jmodels_cli.errors import JModelsError

PROMPT_TOKENS = 18


@click.command()
@model_argument()
@click.option(
    "--prompt-tokens",
    type=click.IntRange(1),
    metavar="N",
    help=f"The prompt's length. Default: {PROMPT_TOKENS}, and a second prompt that crosses a page.",
)
@click.option(
    "--decode-tokens",
    type=click.IntRange(0),
    metavar="N",
    default=3,
    show_default=True,
    help="The greedy steps that follow the prompt.",
)
@json_option
@compute_options()
def verify(
    model: str, prompt_tokens: int | None, decode_tokens: int, as_json: bool, **compute: Any
) -> None:
    """Check that the logits never change.

    Runs fixed prompts on each instruction set of this CPU, with several thread counts and batch
    sizes, and through the prompt cache and speculation. Every machine must print the same hashes
    for the same file, policy, KV type and lengths. Instruction sets past the chosen one are left
    out. For an encoder, the hashes are of its vectors or scores.

    \b
    Example:
      jmodels verify model.gguf --prompt-tokens 600
    """
    from jmodels_cli.generation.loaded_model import ModelWeights
    from jmodels_cli.measure import verify as check

    options = load_options(compute)
    count = prompt_tokens or PROMPT_TOKENS
    runs = []
    with closing(options.new_device()) as device:
        weights = ModelWeights.load(
            options.open(model), options, device, None, count + decode_tokens
        )
        with_pages = prompt_tokens is None
        for run in check.verify(weights, device, count, decode_tokens, with_pages):
            runs.append(run)
            if not as_json:
                how = f"{run.isa:12}threads {run.threads:<4}batch {run.batch_size:<5}"
                click.echo(how + run.logits_sha256)

    identical = len({(run.logits_sha256, run.paged_logits_sha256) for run in runs}) == 1
    if as_json:
        hashes = {k: v if identical else None for k, v in asdict(runs[0]).items() if "sha256" in k}
        click.echo(json.dumps({"identical": identical, **hashes, "runs": list(map(asdict, runs))}))
    elif identical:
        if runs[0].paged_logits_sha256:
            click.echo(f"across a page: {runs[0].paged_logits_sha256}")
        click.echo(f"identical: {runs[0].logits_sha256}")
    if not identical:
        raise JModelsError(
            "the logits differ between runs; please report this, with `jmodels info`"
        )
