"""The `embed` and `rerank` commands, which take a text from each line."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jmodels_cli.commands.helpers import terminal
from jmodels_cli.commands.helpers.options import (
    Command,
    compute_options,
    json_option,
    load_options,
    model_argument,
    together,
)
from jmodels_cli.commands.helpers.terminal import be_quiet, note
from jmodels_cli.errors import JModelsError

if TYPE_CHECKING:
    from jmodels_cli.engine.native import Floats
    from jmodels_cli.generation.loaded_model import LoadedModel

Named = tuple[str, str]  # This is a text, and what an error calls it.


def _shared_options(command: Command) -> Command:
    truncate = click.option(
        "--truncate", is_flag=True, help="Cut a text that is past the model's limit, and go on."
    )
    quiet = click.option("-q", "--quiet", is_flag=True, help="Print no progress or notices.")
    return together([terminal.file_option, truncate, quiet, compute_options()])(command)


@click.command()
@model_argument()
@click.argument("texts", metavar="[TEXT]...", type=terminal.TEXT, nargs=-1)
@click.option(
    "-o",
    "--output",
    metavar="X.npy",
    type=click.Path(path_type=Path),
    help="Write a NumPy matrix with a row for each text, and print nothing.",
)
@click.option(
    "--prompt-name",
    metavar="NAME",
    help="Start each text with this prefix of the model's, or with '' none. Default: the model's.",
)
@_shared_options
def embed(
    model: str,
    texts: tuple[str, ...],
    output: Path | None,
    prompt_name: str | None,
    files: tuple[str, ...],
    truncate: bool,
    **options: Any,
) -> None:
    """Turn texts into vectors.

    It prints one JSON array on a line for each TEXT, or for each line of --file or of piped stdin.
    A text has the same vector on every machine, alone or among others.

    \b
    Examples:
      jmodels embed sentence-transformers/all-MiniLM-L6-v2 "one text" "another"
      jmodels embed model.gguf -f passages.txt --output vectors.npy
    """
    if texts and files:
        raise click.UsageError("give the texts once: as TEXT or with --file")
    if output and output.suffix != ".npy":
        raise click.UsageError("--output writes NumPy's format, so its name must end in .npy")
    files = files if texts else _or_stdin(files, "give TEXT, --file or piped text")
    if output and output.exists() and any(Path(f).exists() and output.samefile(f) for f in files):
        raise JModelsError(f"{output} is the input itself; choose another --output")

    def named() -> Iterator[Named]:
        items = ((text, f"text {n}") for n, text in enumerate(texts, 1)) if texts else _lines(files)
        # An empty pipe often means that its writer failed, and must not cost the user an index.
        if (first := next(items, None)) is None:
            names = " or ".join(map(terminal.source_name, files))
            raise JModelsError(f"there are no texts in {names}")
        yield first
        yield from items

    # A file is read twice, so that a bad line is found before hours of work. A pipe cannot be.
    total = None
    if not any(
        path == "-" or Path(path).is_fifo() or Path(path).is_char_device() for path in files
    ):
        total = sum(1 for _ in named())
    with closing(_load(model, "embed", **options)) as loaded:
        frame = partial(loaded.text_format.single, prefix=loaded.text_format.prefix(prompt_name))
        if total and not truncate:
            for item in _counted("checking", named(), total):
                frame(*item)
        # A bar would be torn up by vectors on the same terminal.
        items = (
            _counted("embedding", named(), total) if output or not sys.stdout.isatty() else named()
        )
        vectors = loaded.embedder.vectors(frame(*item, truncate) for item in items)
        if output:
            _save(vectors, loaded.embedder.width, output)
        else:
            for vector in vectors:
                click.echo(json.dumps(vector.tolist()))
    terminal.note_unused_stdin(files)


@click.command()
@model_argument()
@click.argument("query", type=terminal.TEXT)
@json_option
@_shared_options
def rerank(
    model: str, query: str, as_json: bool, files: tuple[str, ...], truncate: bool, **options: Any
) -> None:
    """Sort lines by how well they answer a query.

    It prints each line of --file or of piped stdin after its score and a tab, best first. A score
    is the model's logit. Blank lines are left out.

    \b
    Example:
      jmodels rerank cross-encoder/ms-marco-MiniLM-L6-v2 "Who wrote Emma?" -f passages.txt
    """
    files = _or_stdin(files, "give --file or piped text")
    lines = {index: item for index, item in enumerate(_lines(files)) if item[0].strip()}
    with closing(_load(model, "rerank", **options)) as loaded:
        frame = loaded.text_format.pair
        if not truncate:
            for item in lines.values():
                frame(query, *item)
        items = _counted("scoring", lines.values(), len(lines))
        scores = loaded.embedder.scores(frame(query, *item, truncate) for item in items)
        ranked = sorted(zip(lines, scores, strict=True), key=lambda pair: -pair[1])
    if as_json:
        click.echo(json.dumps([{"index": i, "score": s, "text": lines[i][0]} for i, s in ranked]))
    else:
        for index, score in ranked:
            line = f"{score:.4f}\t{lines[index][0]}"
            click.echo((terminal.harmless(line) if sys.stdout.isatty() else line).encode())
    if not lines:
        note("the input has no texts")
    terminal.note_unused_stdin(files)


def _or_stdin(files: tuple[str, ...], advice: str) -> tuple[str, ...]:
    if not files and not terminal.stdin_is_piped():
        raise click.UsageError(f"there are no texts; {advice}")
    return files or ("-",)


def _lines(files: Iterable[str]) -> Iterator[Named]:
    """Blank lines keep their places, unless they end a file, where editors leave them."""
    for path in files:
        waiting: list[Named] = []
        for number, line in enumerate(terminal.read_lines(path), 1):
            waiting.append((line, f"line {number} of {terminal.source_name(path)}"))
            if line.strip():
                yield from waiting
                waiting = []


def _counted(label: str, items: Iterable[Named], total: int | None) -> Iterator[Named]:
    from jmodels_cli.reporting import progress

    with progress(label, total, "text") as advance:
        for item in items:
            yield item
            advance(1)


def _load(name: str, task: str, quiet: bool, **options: Any) -> "LoadedModel":
    from jmodels_cli.generation.loaded_model import LoadedModel

    if quiet:
        be_quiet()
    return LoadedModel.load(name, load_options(options | {"speculate": False}), task)


def _save(vectors: Iterable["Floats"], width: int, output: Path) -> None:
    """NumPy leaves room in a header for the number of rows to grow, so it is written again last."""
    from numpy.lib.format import write_array_header_1_0

    from jmodels_cli.system.files import replacing

    header = {"descr": "<f4", "fortran_order": False}
    with replacing(output) as temporary, temporary.open("wb") as file:
        write_array_header_1_0(file, header | {"shape": (0, width)})
        count = 0
        for vector in vectors:
            file.write(vector.astype("<f4").data)
            count += 1
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (count, width)})
