from pathlib import Path

import click

from jmodels_cli.errors import JModelsError
from jmodels_cli.options import CONVERT_TYPES, DEFAULT_CONVERT_TYPE
from jmodels_cli.reporting import mebibytes


@click.command()
@click.argument("source")
@click.argument("out", metavar="OUT.gguf", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--type",
    "type_name",
    type=click.Choice(CONVERT_TYPES, case_sensitive=False),
    metavar="TYPE",
    help=f"{', '.join(CONVERT_TYPES)}. Default: {DEFAULT_CONVERT_TYPE}.",
)
def convert(source: str, out: Path, type_name: str | None) -> None:
    """Convert a safetensors model to GGUF.

    SOURCE is a folder or a Hugging Face name. llama.cpp runs the result too.

    \b
    Example:
      jmodels convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf --type Q5_1
    """
    from jmodels_cli.store import convert as converter
    from jmodels_cli.store import find_source

    if out.exists() and out.suffix != ".gguf":
        raise JModelsError(f"{out} exists and is not a .gguf file; choose another name")
    folder, name, quant = find_source(source, safetensors_only=True)
    if not folder.is_dir():
        raise JModelsError(f"{source} is a file; name a folder that holds a safetensors model")
    converter.convert(folder, out, type_name or quant or DEFAULT_CONVERT_TYPE, name)
    click.echo(f"wrote {out}: {mebibytes(out.stat().st_size)}", err=True)
