"""The `chat` command."""

import sys
from collections.abc import Iterator
from typing import Any

import click

from jmodels_cli.commands.helpers import options as generating
from jmodels_cli.commands.helpers.options import compute_options, model_argument, template_options
from jmodels_cli.commands.helpers.terminal import read_lines, typed_text
from jmodels_cli.errors import JModelsError
from jmodels_cli.system.streams import is_terminal


@click.command()
@model_argument()
@generating.generation_options
@template_options
@compute_options()
def chat(model: str, system: str | None, think: bool | None, quiet: bool, **options: Any) -> None:
    """Hold a conversation in the terminal.

    Type /help for the commands. Ctrl-C stops a reply, and Ctrl-D leaves. If stdin is a pipe, each
    line is one message, unless three quotes join several, and the exit status is 1 if any
    failed. At a terminal, --recommended is always on.

    \b
    Example:
      jmodels chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."
    """
    options["recommended"] = options["recommended"] or is_terminal(sys.stdin)
    loaded, generation = generating.load(model, quiet, options)

    from jmodels_cli.commands.chat.conversation import Conversation, asks_to_leave, whole_entries
    from jmodels_cli.model import Model

    with Model(loaded) as opened:
        if not opened.has_chat_template:
            raise JModelsError(
                "the model has no chat template; --chat-template gives it one, "
                "and `jmodels run` continues a prompt"
            )
        if generation["json_schema"] is not None:
            # A bad schema is refused before the user has typed anything.
            opened.generate([0], **generation).close()
        conversation = Conversation(opened, system, {**generation, "think": think}, quiet)
        has_failed = False
        for entry in whole_entries(_entries()):
            if asks_to_leave(entry):
                break
            try:
                conversation.take(typed_text(entry, "that line"))
            except JModelsError as error:
                click.echo(f"Error: {error}", err=True)
                has_failed = True
            except KeyboardInterrupt:  # It came before the reply began.
                click.echo(err=True)
    if has_failed and not is_terminal(sys.stdin):
        sys.exit(1)


def _entries() -> Iterator[str]:
    if not is_terminal(sys.stdin):
        return read_lines("-")
    from jmodels_cli.commands.chat.editor import typed_entries

    return typed_entries()
