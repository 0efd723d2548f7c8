"""What `serve` and `batch` share."""

import importlib.util
from pathlib import Path

import click

from jmodels_cli.commands.helpers.options import Command
from jmodels_cli.errors import JModelsError


def serving_options(command: Command) -> Command:
    parallel = click.option(
        "--parallel",
        type=click.IntRange(1, 256),
        metavar="N",
        default=8,
        show_default=True,
        help="Requests that a model works on at once.",
    )
    memory = click.option(
        "--kv-memory",
        type=click.IntRange(1),
        metavar="MIB",
        help="For their contexts. Past it, others wait. Default: half of what is free.",
    )
    return parallel(memory(command))


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise JModelsError(
            f"this needs {' and '.join(modules)}; run: pip install 'jmodels-cli[{extra}]'"
        )


def public_name(model: str) -> str:
    """Responses name the model, and should not tell where it lies."""
    return Path(model).absolute().name if Path(model).exists() else model
