"""The `convert` command."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jmodels_cli.commands.helpers.options import model_argument, override_option
from jmodels_cli.commands.helpers.terminal import note, read_text, source_name
from jmodels_cli.errors import JModelsError, mebibytes
from jmodels_cli.files.overrides import Overrides
from jmodels_cli.options import CONVERT_TYPES, DEFAULT_CONVERT_TYPE
from jmodels_cli.store.names import quants_in

if TYPE_CHECKING:
    from jmodels_cli.store.convert.importance import MomentSource


@click.command()
@model_argument("source")
@click.argument("out", metavar="OUT.gguf", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--type",
    "type_name",
    type=click.Choice(CONVERT_TYPES, case_sensitive=False),
    metavar="TYPE",
    help=f"The type of the weights: {', '.join(CONVERT_TYPES)}. "
    f"Default: the one in OUT.gguf's name, or else {DEFAULT_CONVERT_TYPE}.",
)
@click.option(
    "--calibrate",
    metavar="TEXT_FILE",
    type=click.Path(),
    help="Run the model on this text, and round its weights so that they do the least harm.",
)
@click.option(
    "--imatrix",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Weigh the rounding by this importance matrix from llama.cpp.",
)
@override_option
@click.option("--force", is_flag=True, help="Replace OUT.gguf if it exists.")
def convert(
    source: str,
    out: Path,
    type_name: str | None,
    calibrate: str | None,
    imatrix: Path | None,
    override_key: Overrides,
    force: bool,
) -> None:
    """Convert a safetensors model to GGUF, or quantize a GGUF file.

    SOURCE is a folder, a Hugging Face name or a GGUF file. The result is a standard file, which
    llama.cpp can also run. A file that exists is replaced only with --force, and the source never.
    A model that sees also gets its projector, as mmproj-OUT.gguf.

    \b
    Examples:
      jmodels convert model-F16.gguf model-Q4_K_M.gguf --calibrate sample.txt
      jmodels convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf --type Q5_1
    """
    from jmodels_cli.files.gguf_file import GGUFFile
    from jmodels_cli.files.parts import has_projector
    from jmodels_cli.store import convert as converter
    from jmodels_cli.store.convert.from_gguf import requantize
    from jmodels_cli.store.convert.projector import convert_projector, projector_type
    from jmodels_cli.store.convert.tensor_types import GUIDED_CHOICES
    from jmodels_cli.store.resolving import find_source, parse_name
    from jmodels_cli.system.files import check_writable

    if out.is_file() and not _may_be_a_model(out):
        raise JModelsError(f"{out} exists and is not a .gguf file; choose another name")
    if out.exists() and any(
        given and Path(given).exists() and out.samefile(given) for given in (calibrate, imatrix)
    ):
        raise JModelsError(f"{out} is an input itself; choose another name")
    name = parse_name(source)
    quant = None if isinstance(name, Path) else name.quant
    if type_name and quant not in (None, type_name):
        raise click.UsageError(f"{source} and --type {type_name} name different types; give one")
    type_name = type_name or quant or _type_in_name(out)
    moments = _moment_source(calibrate, imatrix)
    if moments and type_name not in GUIDED_CHOICES:
        note(f"{type_name} is written the same without --calibrate or --imatrix")
        moments = None
    if not isinstance(name, Path):
        check_writable(out, overwrite=force)  # The refusal comes before any download.
    path, model_name, _ = find_source(source, "convert")
    if path.is_dir() and override_key.pairs:
        raise JModelsError("--override-key is for a GGUF source; change the folder's config.json")
    projector = out.with_name(f"mmproj-{out.name.removesuffix('.gguf')}.gguf")
    sees = path.is_dir() and has_projector(path)
    if sees:
        check_writable(projector, overwrite=force)
    if path.is_dir():
        converter.convert(path, out, type_name, model_name, force, moments)
    else:
        requantize(path, out, type_name, force, moments, override_key)
    _report(out, type_name)
    if sees:
        convert_projector(path, projector, GGUFFile(out), type_name, force)
        _report(projector, projector_type(type_name))


def _report(out: Path, type_name: str) -> None:
    click.echo(f"wrote {out}: {type_name}, {mebibytes(out.stat().st_size)}", err=True)


def _type_in_name(out: Path) -> str:
    """The last one counts, since a new type is often added to the source's name."""
    types = quants_in(out.name)
    named = types[-1] if types else DEFAULT_CONVERT_TYPE
    if named not in CONVERT_TYPES:
        raise click.UsageError(
            f"{out.name} names the type {named}, which jmodels cannot write; "
            f"choose from {', '.join(CONVERT_TYPES)}"
        )
    return named


def _moment_source(calibrate: str | None, imatrix: Path | None) -> "MomentSource | None":
    from jmodels_cli.measure.calibration import measure_moments
    from jmodels_cli.store.convert.importance import read_imatrix

    if calibrate is not None and imatrix:
        raise click.UsageError("give --calibrate or --imatrix, and not both")
    if calibrate is None:
        return read_imatrix(imatrix) if imatrix else None
    if not (text := read_text(calibrate)).strip():
        raise JModelsError(f"there is no text in {source_name(calibrate)}")
    return partial(measure_moments, text)


def _may_be_a_model(path: Path) -> bool:
    """An empty file counts, since that is what `mktemp` makes."""
    if path.suffix == ".gguf":
        return True
    with path.open("rb") as file:
        return file.read(4) in (b"GGUF", b"")
