"""The `perplexity` command."""

import json
from dataclasses import replace
from typing import Any

import click

from jmodels_cli.commands.helpers.options import (
    compute_options,
    json_option,
    load_options,
    model_argument,
)
from jmodels_cli.commands.helpers.terminal import file_option, read_inputs
from jmodels_cli.options import POLICIES

DEFAULT_WINDOW = 512


@click.command()
@model_argument()
@file_option
@click.option(
    "--against",
    metavar="POLICY|MODEL",
    help="Compare with a reference: another policy, or another file of the same model. "
    "Its KV cache is f16.",
)
@click.option(
    "--chunks", type=click.IntRange(1), metavar="N", help="Score only the first N windows."
)
@json_option
@compute_options(default_context=str(DEFAULT_WINDOW))
def perplexity(
    model: str,
    files: tuple[str, ...],
    against: str | None,
    chunks: int | None,
    as_json: bool,
    **compute: Any,
) -> None:
    """Measure how well a model predicts a text.

    As llama-perplexity does, it cuts the text into windows of --ctx-size tokens and scores the
    second half of each. Lower is better. --against adds the KL divergence from a reference, and how
    often the two agree on the top token.

    \b
    Examples:
      jmodels perplexity model.gguf -f text.txt --against dequantize
      jmodels perplexity model-Q4_K_M.gguf -f text.txt --against model-F16.gguf
    """
    from jmodels_cli.measure import perplexity as measure

    if not (documents := read_inputs(files, use_stdin=True)):
        raise click.UsageError("there is no text; give --file or piped text")
    text = "".join(documents).removesuffix("\n")
    options = load_options(compute | {"ctx_size": compute["ctx_size"] or DEFAULT_WINDOW})
    models = [(options.open(model), options)]
    if against in POLICIES:
        models.append((models[0][0], replace(options, policy=against, kv_type="f16")))
    elif against is not None:
        exact = replace(options, policy="precise", kv_type="f16", lora=None, lora_scale=None)
        models.append((options.open(against), exact))
    report = measure.perplexity(models, text, chunks)

    lines = ["perplexity {perplexity:.4f} +/- {standard_error:.4f} over {tokens} tokens"]
    if against is not None:
        lines += [
            "against {against}: perplexity {against_perplexity:.4f}",
            "KL divergence {kl_divergence:.6f}, same top token {top_token_agreement:.2%}",
        ]
        report["against"] = against
    click.echo(json.dumps(report) if as_json else "\n".join(lines).format_map(report))
