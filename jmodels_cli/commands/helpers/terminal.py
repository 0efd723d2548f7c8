"""Reads text from files and pipes, and shows replies."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from jmodels_cli.errors import JModelsError, one_line, well_formed
from jmodels_cli.options import constraint_of
from jmodels_cli.system import text as decoding
from jmodels_cli.system.streams import is_terminal, stdin_has_unread_bytes

if TYPE_CHECKING:
    from jmodels_cli.chat.replies import Part
    from jmodels_cli.files.pictures import Picture
    from jmodels_cli.generation.result import Result

# Python writes each byte that the locale cannot decode as one of these surrogates.
_UNDECODED = re.compile("(?<![\ud800-\udbff])[\udc80-\udcff]+")
_NO_MEMORY = "there is no memory for more"
# Fewer guesses than these made no difference to the speed, and are not worth a mention.
LEAST_GUESSES = 8
LEAST_GUESSED_SHARE = 0.1

file_option = click.option(
    "-f",
    "--file",
    "files",
    metavar="PATH",
    multiple=True,
    help="Read text from a file, or from stdin if PATH is -. May be repeated.",
)


class _Text(click.ParamType):  # type: ignore[type-arg]  # Only recent versions are generic.
    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return typed_text(value, "an argument")


TEXT = _Text()


def typed_text(text: str, name: str) -> str:
    """Decodes as UTF-8 any bytes of an argument or a typed line that the locale could not."""
    try:
        text = _UNDECODED.sub(lambda run: run[0].encode(errors="surrogateescape").decode(), text)
    except UnicodeDecodeError:
        raise JModelsError(f"{name} is not UTF-8 text") from None
    return well_formed(text)


def note(message: str) -> None:
    from jmodels_cli.reporting import log  # `logging` would be a tenth of the time of --help.

    log.warning("%s", message)


def be_quiet() -> None:
    from jmodels_cli.reporting import log

    log.setLevel("ERROR")


def stdin_is_piped() -> bool:
    return sys.stdin is not None and not is_terminal(sys.stdin)


def read_text(path: str) -> str:
    with _opened(path) as file:
        return decoding.read(file, source_name(path))


def read_lines(path: str) -> Iterator[str]:
    """Yields the lines of a file of any size, without their ends."""
    with _opened(path) as file:
        yield from decoding.lines(file, source_name(path))


def source_name(path: str) -> str:
    return "stdin" if path == "-" else path


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    """Opens a file, or stdin for `-`."""
    if path != "-":
        with decoding.reading(path), Path(path).open("rb") as file:
            yield file
    elif sys.stdin is None:
        raise JModelsError("cannot read stdin: it is closed")
    else:
        yield sys.stdin.buffer


def gather_pictures(
    images: Sequence[str], files: Sequence[str]
) -> tuple[list["Picture"], tuple[str, ...]]:
    """Returns the pictures among both lists, and the files that are left."""
    if not (images or files):
        return [], ()
    from jmodels_cli.files.pictures import Picture, check_count, is_picture_file

    paths = [*images, *filter(is_picture_file, files)]
    check_count(len(paths))
    pictures = []
    for path in paths:
        if path == "-":
            with _opened(path) as file:
                pictures.append(Picture.read(file, source_name(path)))
        else:
            pictures.append(Picture.of(path))
    return pictures, tuple(path for path in files if not is_picture_file(path))


def gather_prompt(
    text: str | None, prompt: str | None, files: Sequence[str], raw: bool, use_stdin: bool
) -> str:
    """Returns the files or the piped text, and then the question. A blank line parts each from the
    next, unless the prompt is `raw`."""
    if text is not None and prompt is not None:
        raise click.UsageError("give the prompt once: as PROMPT or with --prompt")
    documents = read_inputs(files, use_stdin)
    if not any(documents) and text is None and prompt is None:
        raise click.UsageError(
            "there is no prompt; give PROMPT, --prompt, --file or piped text, or use `jmodels chat`"
        )
    parts = [part for part in (*documents, text, prompt) if part]
    if not raw:
        parts[:-1] = [part.rstrip("\n") + "\n\n" for part in parts[:-1]]
    return "".join(parts)


def read_inputs(files: Sequence[str], use_stdin: bool) -> list[str]:
    """Returns the text of each file, or with no files and `use_stdin`, any piped text.

    An empty file gets a notice, and so does piped text that goes unused. That is looked for as the
    command ends, when even a slow writer has had its turn, and it is left in the pipe.
    """
    if not files and use_stdin:
        return [read_text("-")] if stdin_is_piped() else []
    texts = list(map(read_text, files))

    @click.get_current_context().call_on_close
    def note_what_was_missed() -> None:
        for path, text in zip(files, texts, strict=True):
            if not text:
                note(f"{source_name(path)} is empty")
        note_unused_stdin(files)

    return texts


def note_unused_stdin(files: Sequence[str]) -> None:
    if not any(map(is_stdin, files)) and stdin_has_unread_bytes():
        note("the text on stdin was not used; --file - reads it")


def is_stdin(path: str) -> bool:
    with suppress(OSError, ValueError):
        return path == "-" or os.path.samestat(Path(path).stat(), os.fstat(0))
    return False


_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # Tab and line feed are harmless.


class ReplyPrinter:
    """Shows a reply as it comes: the answer on stdout, and any thinking on stderr, dimmed."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._thinking_line_is_open = False

    def show(self, part: "Part") -> None:
        kind, piece = part
        if kind == "text":
            if self._thinking_line_is_open:
                click.echo(err=True)
            click.echo((harmless(piece) if sys.stdout.isatty() else piece).encode(), nl=False)
            self._thinking_line_is_open = False
        elif not self._quiet:
            click.secho(harmless(piece), dim=True, nl=False, err=True)
            self._thinking_line_is_open = True

    def finish(self, ends_line: bool = True) -> None:
        """Ends an open line of thinking. On a terminal, the answer's own line feed does that."""
        if self._thinking_line_is_open and not sys.stdout.isatty():
            click.echo(err=True)
        click.echo(nl=ends_line)


def show_exactly(text: str) -> None:
    is_seen = sys.stdout.isatty()
    click.echo((harmless(text) if is_seen else text).encode(), nl=is_seen and text[-1:] != "\n")


def show_ending(result: "Result", options: Mapping[str, Any], ctx_size: int, quiet: bool) -> None:
    """Says why a reply was cut short, and how fast it came. A reply that must not pass for an
    answer is an error: part of one that was constrained, or one that ran out of memory."""
    if cause := _why_cut_short(result, options, ctx_size):
        ending = f"stopped after {len(result.token_ids)} tokens: {cause}"
        if constraint := constraint_of(options):
            what = "JSON" if constraint == "json_schema" else "answer"
            raise JModelsError(f"the {what} is incomplete, because it {ending}")
        if cause == _NO_MEMORY:
            raise JModelsError(ending)
        if not quiet:
            # The log shows a notice only once, and each reply needs its own.
            click.echo(f"Note: {ending}", err=True)
    if not quiet:
        click.secho(_closing_line(result), dim=True, err=True)


def _why_cut_short(result: "Result", options: Mapping[str, Any], ctx_size: int) -> str | None:
    count = len(result.token_ids)
    if result.finish_reason == "abort":
        return "it was interrupted"
    if result.finish_reason == "length":
        if count >= options["max_tokens"]:
            return "that is --max-tokens"
        return "the context is full" if result.prompt_tokens + count >= ctx_size else _NO_MEMORY
    if options["json_schema"] is not None and options["stop"]:
        try:
            json.loads(result.text)
        except ValueError:
            return "it met --stop"
    return None


def _closing_line(result: "Result") -> str:
    def rate(tokens_per_s: float | None) -> str:
        return "" if tokens_per_s is None else f" at {tokens_per_s:.1f} tokens/s"

    computed = result.prompt_tokens - result.cached_tokens
    prefill = f"prefill {computed} tokens{rate(result.prefill_tokens_per_s)}"
    decode = f"decode {len(result.token_ids)} tokens{rate(result.decode_tokens_per_s)}"
    if result.cached_tokens:
        prefill += f" after {result.cached_tokens} cached"
    if result.encode_s:
        prefill += f", with {result.encode_s:.1f} s for pictures"
    least_guesses = max(LEAST_GUESSES, len(result.token_ids) * LEAST_GUESSED_SHARE)
    if result.drafted_tokens >= least_guesses:
        decode += f", {result.acceptance_rate:.0%} of {result.drafted_tokens} drafted accepted"
    if result.sketched_tokens >= least_guesses:
        share = result.sketch_acceptance_rate
        decode += f", {share:.0%} of {result.sketched_tokens} sketched confirmed"
    threads = "1 thread" if result.threads == 1 else f"{result.threads} threads"
    parts = [prefill, decode, f"{result.isa}, {threads}"]
    return " | ".join(parts if result.seed is None else [*parts, f"seed {result.seed}"])


def harmless(text: str) -> str:
    """Escapes control characters, because a model's file chooses what its tokens spell, and a
    terminal would obey them. Carriage returns, which could hide a line, are dropped."""
    return _CONTROLS.sub(lambda match: one_line(match[0]), text.replace("\r", ""))
