"""The `tokenize` command."""

import json

import click

from jmodels_cli.commands.helpers.options import model_argument, override_option
from jmodels_cli.commands.helpers.terminal import TEXT, file_option, read_inputs
from jmodels_cli.files.overrides import Overrides


@click.command()
@model_argument()
@click.argument("text", type=TEXT, required=False)
@file_option
@click.option(
    "--special", is_flag=True, help="Turn the spelling of a control token into that token."
)
@click.option("--no-bos", is_flag=True, help="Add no BOS token, even if the model wants one.")
@override_option
def tokenize(
    model: str,
    text: str | None,
    files: tuple[str, ...],
    special: bool,
    no_bos: bool,
    override_key: Overrides,
) -> None:
    """Print the token ids of a text.

    It prints one JSON array. The text comes from TEXT, from --file or from piped stdin, and several
    files are joined as `cat` joins them. MODEL may be a file that holds only a vocabulary.

    \b
    Example:
      jmodels tokenize model.gguf "Hello, world"
    """
    if text is not None and files:
        raise click.UsageError("give the text once: as TEXT or with --file")
    documents = read_inputs(files, use_stdin=text is None)
    if text is None:
        if not documents:
            raise click.UsageError("there is no text; give TEXT, --file or piped text")
        text = "".join(documents)

    from jmodels_cli.store.resolving import open_model
    from jmodels_cli.tokenizer import Tokenizer

    tokenizer = Tokenizer(open_model(model, "tokenize", overrides=override_key).metadata)
    click.echo(json.dumps(tokenizer.encode(text, special, bos=not no_bos)))
