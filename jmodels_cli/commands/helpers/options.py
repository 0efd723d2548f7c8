"""The options that several commands share."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from jmodels_cli.commands.helpers.terminal import TEXT, read_text
from jmodels_cli.options import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_MAX_TOKENS,
    ISAS,
    MAX_BATCH_SIZE,
    MAX_THREADS,
    POLICIES,
)
from jmodels_cli.reporting import log

if TYPE_CHECKING:
    from jmodels_cli.engine.settings import Settings
    from jmodels_cli.generation.loaded_model import LoadedModel
    from jmodels_cli.generation.request import Options

Command = TypeVar("Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _checked_date(context: click.Context, option: click.Parameter, date: str | None) -> str | None:
    if date is None:
        return None
    from jmodels_cli.chat.templates import check_date

    return check_date(date)


date_option = click.option(
    "--date",
    metavar="YYYY-MM-DD",
    callback=_checked_date,
    help="The date that the chat template sees. Default: today.",
)


class CommaList(click.ParamType):  # type: ignore[type-arg]  # generic only in recent versions
    def __init__(self, item_type: "click.ParamType[Any]") -> None:
        self._item_type = item_type
        self.name = "list"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[Any]:
        items = value if isinstance(value, list) else str(value).split(",")
        return [self._item_type.convert(item, param, ctx) for item in items]


def compute_options(
    lists: bool = False, default_context: str = "the model's limit"
) -> Callable[[Command], Command]:
    """Named as `Model.load` names them. With `lists`, some take several values, as in 1,2."""

    def several(kind: "click.ParamType[Any]") -> "click.ParamType[Any]":
        return CommaList(kind) if lists else kind

    threads, number = click.IntRange(1, MAX_THREADS), "N,..." if lists else "N"
    options = [
        click.option(
            "-t",
            "--threads",
            type=several(threads),
            metavar=number,
            help="Threads. Default: one for each big physical core.",
        ),
        click.option(
            "--decode-threads", type=threads, metavar="N", help="Threads while generating."
        ),
        click.option(
            "-b",
            "--batch-size",
            type=several(click.IntRange(1, MAX_BATCH_SIZE)),
            metavar=number,
            default=DEFAULT_BATCH_SIZE,
            show_default=True,
            help="Prompt tokens in one pass.",
        ),
        click.option(
            "-c",
            "--ctx-size",
            type=click.IntRange(1),
            metavar="N",
            help=f"The most tokens in the context. Default: {default_context}.",
        ),
        click.option(
            "--policy",
            type=several(click.Choice(POLICIES)),
            metavar="NAME",
            default="packed",
            show_default=True,
            help=f"How weights are held: {', '.join(POLICIES)}.",
        ),
        click.option(
            "--isa",
            type=several(click.Choice(ISAS)),
            metavar="NAME",
            help=f"Kernels: {', '.join(ISAS)}.",
        ),
        click.option("--disable-neon", is_flag=True, help="Use scalar kernels on AArch64."),
        click.option("--disable-avx2", is_flag=True, help="Use scalar kernels on x86."),
    ]
    return together(options)


def together(options: list[Callable[[Command], Command]]) -> Callable[[Command], Command]:
    """One decorator, which lists the options in their order."""
    return lambda command: reduce(lambda done, option: option(done), reversed(options), command)


def chosen_settings(compute: dict[str, Any]) -> "Settings":
    from jmodels_cli.engine.settings import Settings

    return Settings.choose(**{k: v for k, v in compute.items() if k not in ("policy", "ctx_size")})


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

    from jmodels_cli.generation.loaded_model import LoadedModel
    from jmodels_cli.generation.request import Options

    generation = {key: options.pop(key) for key in Options.__optional_keys__ & options.keys()}
    return LoadedModel.load(name, **options), cast(Options, generation)
