"""How `run` and `chat` show a reply."""

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from jmodels_cli.errors import one_line
from jmodels_cli.reporting import log

if TYPE_CHECKING:
    from jmodels_cli.generation.result import Result
    from jmodels_cli.text.reply import Part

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
