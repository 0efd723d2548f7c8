import json
from dataclasses import asdict
from typing import Any

import click

from jmodels_cli.commands.helpers.options import chosen_settings, compute_options, json_option
from jmodels_cli.errors import JModelsError


@click.command()
@click.argument("model")
@click.option(
    "--prompt-tokens",
    type=click.IntRange(1),
    metavar="N",
    default=18,
    show_default=True,
    help="The length of the fixed prompt.",
)
@click.option(
    "--decode-tokens",
    type=click.IntRange(0),
    metavar="N",
    default=3,
    show_default=True,
    help="Greedy steps after it.",
)
@json_option
@compute_options()
def verify(
    model: str, prompt_tokens: int, decode_tokens: int, as_json: bool, **compute: Any
) -> None:
    """Check that the logits never change.

    Runs a fixed prompt on each instruction set of this CPU, and with several thread counts and
    batch sizes. Every machine must print the same hash for the same file, policy and lengths.
    Instruction sets past the chosen one are left out.

    \b
    Example:
      jmodels verify model.gguf --prompt-tokens 600
    """
    from jmodels_cli.engine.isa import isas_up_to
    from jmodels_cli.measure import verify as check
    from jmodels_cli.measure.workload import load_network
    from jmodels_cli.store import open_model

    settings = chosen_settings(compute)
    isas = isas_up_to(settings.isa)
    length = prompt_tokens + decode_tokens
    network = load_network(
        open_model(model), compute["policy"], settings.threads, length, compute["ctx_size"]
    )
    runs = []
    for run in check.verify(
        network, check.variations(settings, isas), prompt_tokens, decode_tokens
    ):
        runs.append(run)
        if not as_json:
            click.echo(
                f"{run.isa:12}threads {run.threads:<4}batch {run.batch_size:<5}{run.logits_sha256}"
            )

    identical = len({run.logits_sha256 for run in runs}) == 1
    digest = runs[0].logits_sha256
    if as_json:
        report = {"identical": identical, "logits_sha256": digest if identical else None}
        click.echo(json.dumps({**report, "runs": [asdict(run) for run in runs]}))
    elif identical:
        click.echo(f"identical: {digest}")
    if not identical:
        raise JModelsError(
            "the logits differ between runs; please report this, with `jmodels info`"
        )
