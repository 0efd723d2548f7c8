"""Reads text from files and pipes, and shows replies."""

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from jmodels_cli.errors import JModelsError, one_line
from jmodels_cli.reporting import log

if TYPE_CHECKING:
    from jmodels_cli.chat.replies import Part
    from jmodels_cli.generation.result import Result

MAX_CHARACTERS = 1 << 26

file_option = click.option(
    "-f", "--file", metavar="PATH", help="Read text from a UTF-8 file, or from stdin if it is -."
)


class _Text(click.ParamType):  # type: ignore[type-arg]  # generic only in recent versions
    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        """Bytes that the locale could not decode are UTF-8, as files are."""
        return value.encode(errors="surrogateescape").decode(errors="surrogateescape")


TEXT = _Text()


def stdin_is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def read_text(path: str) -> str:
    """A byte order mark and Windows line ends make no difference."""
    name = "stdin" if path == "-" else path
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text: str = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise JModelsError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise JModelsError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_CHARACTERS:
        raise JModelsError(f"{name} is longer than the limit of {MAX_CHARACTERS} characters")
    return text


_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed


def show_reply(parts: Iterable["Part"], quiet: bool) -> None:
    """The answer goes to stdout, and any thinking to stderr, dimmed."""
    line_is_open = False
    for kind, piece in parts:
        if kind == "text":
            if line_is_open:
                click.echo(err=True)
            click.echo((_harmless(piece) if sys.stdout.isatty() else piece).encode(), nl=False)
            line_is_open = False
        elif not quiet:
            click.secho(_harmless(piece), dim=True, nl=False, err=True)
            line_is_open = True
    if line_is_open and not sys.stdout.isatty():
        click.echo(err=True)


def show_ending(result: "Result", max_tokens: int, quiet: bool) -> None:
    """Says why a reply was cut short, and how fast it came."""
    if result.finish_reason == "length":
        cause = (
            "the context is full" if len(result.token_ids) < max_tokens else "that is --max-tokens"
        )
        log.warning("stopped after %d tokens: %s", len(result.token_ids), cause)
    if not quiet:
        click.echo(_closing_line(result), err=True)


def _closing_line(result: "Result") -> str:
    def rate(tokens_per_s: float | None) -> str:
        return "" if tokens_per_s is None else f" at {tokens_per_s:.1f} tokens/s"

    computed = result.prompt_tokens - result.cached_tokens
    prefill = f"prefill {computed} tokens{rate(result.prefill_tokens_per_s)}"
    decode = f"decode {len(result.token_ids)} tokens{rate(result.decode_tokens_per_s)}"
    if result.cached_tokens:
        prefill += f" after {result.cached_tokens} cached"
    if result.drafted_tokens:
        decode += f", {result.acceptance_rate:.0%} of {result.drafted_tokens} drafted accepted"
    parts = [prefill, decode, f"{result.isa}, {result.threads} thread{'s' * (result.threads > 1)}"]
    return " | ".join(parts if result.seed is None else [*parts, f"seed {result.seed}"])


def _harmless(text: str) -> str:
    """A model's file chooses what its tokens spell, and a terminal would obey an escape sequence.
    A carriage return could hide a line, and is no loss."""
    return _CONTROLS.sub(lambda match: one_line(match[0]), text.replace("\r", ""))
