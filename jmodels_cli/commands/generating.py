"""The options of `run` and `chat`, and the model that they load."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from jmodels_cli.choices import DEFAULT_MAX_TOKENS
from jmodels_cli.commands.options import Command, together
from jmodels_cli.commands.text_input import TEXT, read_text
from jmodels_cli.reporting import log

if TYPE_CHECKING:
    from jmodels_cli.generation.request import Options
    from jmodels_cli.loaded_model import LoadedModel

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
    click.option("--system", type=TEXT, help="A system message."),
    click.option(
        "--stop", type=TEXT, multiple=True, help="Stop before this text. May be repeated."
    ),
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
    return together(_OPTIONS)(command)


def load(name: str, quiet: bool, options: dict[str, Any]) -> tuple["LoadedModel", "Options"]:
    """The model, and those of the options that are for generating."""
    from jmodels_cli.engine.memory import expect_weights

    if quiet:
        log.setLevel(logging.ERROR)
    schema = options["json_schema"]
    if schema is not None:
        is_inline = schema.lstrip().startswith("{")
        options["json_schema"] = TEXT(schema) if is_inline else read_text(schema)
    with suppress(OSError):  # a hub name has no size yet
        expect_weights(Path(name).stat().st_size)

    from jmodels_cli.generation.request import Options
    from jmodels_cli.loaded_model import LoadedModel

    generation = {key: options.pop(key) for key in Options.__optional_keys__ & options.keys()}
    return LoadedModel.load(name, **options), cast(Options, generation)
