from typing import Any

import click

from jmodels_cli.commands.helpers import options as generating
from jmodels_cli.commands.helpers.options import compute_options, date_option
from jmodels_cli.errors import JModelsError


@click.command()
@click.argument("model")
@generating.generation_options
@date_option
@compute_options()
def chat(model: str, system: str | None, think: bool | None, quiet: bool, **options: Any) -> None:
    """Hold a conversation in the terminal.

    /help lists what else you can type. Ctrl-C stops a reply, and Ctrl-D leaves.

    \b
    Example:
      jmodels chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."
    """
    loaded, generation = generating.load(model, quiet, options)

    from jmodels_cli.commands.helpers.conversation import Conversation, entries
    from jmodels_cli.model import Model

    with Model(loaded) as opened:
        if not opened.has_chat_template:
            raise JModelsError("the model has no chat template; `jmodels run` continues a prompt")
        if generation["json_schema"] is not None:
            opened.generate([0], **generation)  # so that a bad schema is refused before any typing
        conversation = Conversation(opened, system, {**generation, "think": think}, quiet)
        for entry in entries():
            if entry.strip() == "/bye":
                break
            try:
                conversation.take(entry)
            except JModelsError as error:
                click.echo(f"Error: {error}", err=True)
