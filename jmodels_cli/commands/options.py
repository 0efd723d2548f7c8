"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

import click

from jmodels_cli.choices import DEFAULT_BATCH_SIZE, ISAS, MAX_BATCH_SIZE, MAX_THREADS, POLICIES

if TYPE_CHECKING:
    from jmodels_cli.engine.settings import Settings

Command = TypeVar("Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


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
