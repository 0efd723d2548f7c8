"""`pull`, `list` and `rm`."""

import json
import sys

import click

from jmodels_cli.commands.helpers.options import json_option
from jmodels_cli.errors import one_line
from jmodels_cli.reporting import mebibytes


@click.command()
@click.argument("model")
def pull(model: str) -> None:
    """Download a model, and convert it if need be.

    It prints the GGUF file's path. The name then works offline. A download that was stopped goes on
    from where it was.

    \b
    Example:
      jmodels pull HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M
    """
    from jmodels_cli.store import open_model

    path = open_model(model).path  # the repository chose its name
    click.echo(one_line(str(path)) if sys.stdout.isatty() else bytes(path))


@click.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List downloads, conversions and the prompt cache.

    \b
    Example:
      jmodels list --json
    """
    from jmodels_cli.store.library import items

    found = items()
    if as_json:
        rows = [
            {
                "name": item.name,
                "kind": item.kind,
                "bytes": item.size,
                "paths": list(map(str, item.paths)),
            }
            for item in found
        ]
        click.echo(json.dumps(rows))
        return
    width = max((len(item.name) for item in found), default=0)
    for item in found:
        click.echo(f"{one_line(item.name):{width}}  {item.kind:11}  {mebibytes(item.size):>12}")


@click.command()
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Delete what `list` shows.

    A name with no :QUANT means all that there is of that model. A file or folder of your own is
    never deleted.

    \b
    Examples:
      jmodels rm owner/repo:Q8_0
      jmodels rm prompt-cache
    """
    from jmodels_cli.store.library import remove

    for name in names:
        click.echo(f"removed {name}: {mebibytes(remove(name))}", err=True)
