"""What `run` and `chat` share: their options, and how they show a reply."""

import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jmodels_cli.choices import DEFAULT_MAX_TOKENS
from jmodels_cli.commands.options import Command
from jmodels_cli.commands.text_input import read_text
from jmodels_cli.reporting import log

if TYPE_CHECKING:
    from jmodels_cli import Model, Result, Stream

_OPTIONS = [
    click.option(
        "-n",
        "--max-tokens",
        type=click.IntRange(0),
        metavar="N",
        default=DEFAULT_MAX_TOKENS,
        show_default=True,
        help="The most tokens to generate.",
    ),
    click.option("--system", help="A system message."),
    click.option("--stop", multiple=True, help="Stop before this text. May be repeated."),
    click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn."),
    click.option(
        "--temp",
        type=click.FloatRange(0, 100),
        metavar="X",
        default=0,
        help="Temperature. Default: 0, which is greedy.",
    ),
    click.option(
        "--top-k",
        type=click.IntRange(0),
        metavar="N",
        default=0,
        help="Sample from the N likeliest tokens; 0 for all.",
    ),
    click.option(
        "--top-p",
        type=click.FloatRange(0, 1),
        metavar="X",
        default=1,
        help="Sample from the fewest tokens that have probability X.",
    ),
    click.option(
        "--min-p",
        type=click.FloatRange(0, 1),
        metavar="X",
        default=0,
        help="Skip tokens less than X times as likely as the best.",
    ),
    click.option(
        "--repeat-penalty",
        type=click.FloatRange(0.01, 100),
        metavar="X",
        default=1,
        help="Penalize the last 64 tokens; 1 for none.",
    ),
    click.option("--seed", type=click.IntRange(0), metavar="N", help="Makes sampling repeatable."),
    click.option("-q", "--quiet", is_flag=True, help="Print no progress, notices or speeds."),
    click.option(
        "--json-schema", metavar="JSON|PATH", help="Answer in JSON that follows this schema."
    ),
    click.option(
        "--think/--no-think", default=None, help="Switch thinking on or off. Default: the model's."
    ),
    click.option(
        "--speculate/--no-speculate",
        default=True,
        help="Check guesses from the context in one pass. It never changes the answer.",
    ),
    click.option(
        "--prompt-cache/--no-prompt-cache",
        default=True,
        help="Reuse the work on earlier prompts. It never changes the answer.",
    ),
]


def generation_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def load(name: str, quiet: bool, options: dict[str, Any]) -> tuple["Model", dict[str, Any]]:
    """The model, and those of the options that are for generating."""
    from jmodels_cli.engine.memory import expect_weights

    if quiet:
        log.setLevel(logging.ERROR)
    schema = options["json_schema"]
    if schema is not None and not schema.lstrip().startswith("{"):
        options["json_schema"] = read_text(schema)
    with suppress(OSError):  # a hub name has no size yet
        expect_weights(Path(name).stat().st_size)

    from jmodels_cli.generation.request import Options
    from jmodels_cli.model import Model

    generation = {key: options.pop(key) for key in Options.__optional_keys__ & options.keys()}
    return Model.load(name, **options), generation


def show(stream: "Stream", quiet: bool) -> None:
    """The answer goes to stdout, and any thinking to stderr, dimmed."""
    line_is_open = False
    for kind, piece in stream.with_reasoning():
        if kind == "text":
            if line_is_open:
                click.echo(err=True)
            click.echo(piece.encode(), nl=False)
            line_is_open = False
        elif not quiet:
            click.secho(piece, dim=True, nl=False, err=True)
            line_is_open = True
    if line_is_open and not sys.stdout.isatty():
        click.echo(err=True)


def close(result: "Result", max_tokens: int, quiet: bool) -> None:
    """Says why a reply was cut short, and how fast it came."""
    if result.finish_reason == "length":
        cause = (
            "the context is full" if len(result.token_ids) < max_tokens else "that is --max-tokens"
        )
        log.warning("stopped after %d tokens: %s", len(result.token_ids), cause)
    if not quiet:
        click.echo(_closing_line(result), err=True)


def _closing_line(result: "Result") -> str:
    def rate(tokens_per_s: float | None) -> str:
        return "" if tokens_per_s is None else f" at {tokens_per_s:.1f} tokens/s"

    computed = result.prompt_tokens - result.cached_tokens
    prefill = f"prefill {computed} tokens{rate(result.prefill_tokens_per_s)}"
    decode = f"decode {len(result.token_ids)} tokens{rate(result.decode_tokens_per_s)}"
    if result.cached_tokens:
        prefill += f" after {result.cached_tokens} cached"
    if result.drafted_tokens:
        decode += f", {result.acceptance_rate:.0%} of {result.drafted_tokens} drafted accepted"
    parts = [prefill, decode, f"{result.isa}, {result.threads} thread{'s' * (result.threads > 1)}"]
    return " | ".join(parts if result.seed is None else [*parts, f"seed {result.seed}"])
