"""The commands that manage model files: `pull`, `pack`, `list` and `rm`."""

import json
import sys

import click

from jmodels_cli.commands.helpers.options import (
    json_option,
    model_argument,
    override_option,
    policy_option,
)
from jmodels_cli.errors import mebibytes, one_line
from jmodels_cli.files.overrides import Overrides
from jmodels_cli.options import POLICIES


@click.command()
@model_argument()
@override_option
@click.option("--mmproj", is_flag=True, help="Fetch the projector too, before a picture needs it.")
def pull(model: str, override_key: Overrides, mmproj: bool) -> None:
    """Download a model, and convert it if need be.

    It prints the GGUF file's path, and the name works offline from then on. A download that was
    interrupted continues from where it stopped. One that jmodels could not run, or that the disk
    has no room for, never starts.

    \b
    Example:
      jmodels pull HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M
    """
    from jmodels_cli.store.resolving import open_model

    file = open_model(model, "pull", overrides=override_key)
    if mmproj:
        from jmodels_cli.architectures import build_network
        from jmodels_cli.generation.load_options import LoadOptions
        from jmodels_cli.generation.sight import Projector

        Projector(model, file, build_network(file), LoadOptions()).encoder()
    path = file.path
    # The repository chose the file's name, which may hold a terminal's control characters.
    click.echo(one_line(str(path)) if sys.stdout.isatty() else bytes(path))


@click.command()
@model_argument()
@policy_option(click.Choice(POLICIES))
@override_option
def pack(model: str, policy: str, override_key: Overrides) -> None:
    """Keep a model's packed weights on disk, so that it starts at once.

    They go into the cache folder, and take about as much space as the model. Later loads map them,
    so processes share one copy, and the model may be larger than memory. If they are there already,
    it checks every byte. `jmodels rm --packed MODEL` deletes them.

    \b
    Example:
      jmodels pack model.gguf
    """
    from jmodels_cli.architectures import build_network
    from jmodels_cli.engine.native import DefaultFloatMode
    from jmodels_cli.engine.weights import Numerics
    from jmodels_cli.store.packed import PackedFile
    from jmodels_cli.store.resolving import open_model
    from jmodels_cli.system.resources import default_threads

    with DefaultFloatMode():
        file = open_model(model, overrides=override_key)
        packed = PackedFile(file, build_network(file, Numerics(policy)).weights, default_threads())
        if not (is_there := packed.open(trusts_stamp=False)):
            packed.check_space()
            packed.write()
    done = "checked" if is_there else "wrote"
    click.echo(f"{done} {packed.path}: {mebibytes(packed.size)}", err=True)


@click.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List downloads, conversions, packed weights, the prompt cache and chat history.

    The models that Ollama has downloaded are listed too, and run in place by their names.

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
    if not found:
        first = "HuggingFaceTB/SmolLM2-135M-Instruct"
        click.echo(f"No models yet. To get a small one, run: jmodels pull {first}", err=True)
    width = max((len(item.name) for item in found), default=0)
    for item in found:
        click.echo(f"{one_line(item.name):{width}}  {item.kind:11}  {mebibytes(item.size):>12}")


@click.command()
@model_argument("names", metavar="MODEL...", nargs=-1, required=True)
@click.option("--packed", is_flag=True, help="Delete only the packed weights, and keep the model.")
def rm(names: tuple[str, ...], packed: bool) -> None:
    """Delete downloads, conversions, packed weights, the prompt cache or chat history.

    It takes the names that `jmodels list` shows. A name without :QUANT deletes every quantization
    of that model. Only files that jmodels wrote are ever deleted, so of a file or folder of your
    own, only its conversions and packed weights go.

    \b
    Examples:
      jmodels rm owner/repo:Q8_0
      jmodels rm prompt-cache
    """
    from jmodels_cli.store.library import remove

    for name in names:
        what, freed, kept = remove(name, packed)
        remark = f"; {mebibytes(kept)} stays, since other files in the hub's cache share it"
        click.echo(f"removed {what}: {mebibytes(freed)}{remark if kept else ''}", err=True)
