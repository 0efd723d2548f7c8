import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from jmodels_cli.commands.helpers.options import (
    compute_options,
    generation_options,
    json_option,
    load,
    model_argument,
    template_options,
)
from jmodels_cli.commands.helpers.terminal import (
    TEXT,
    ReplyPrinter,
    file_option,
    gather_pictures,
    gather_prompt,
    is_stdin,
    note,
    read_text,
    show_ending,
    show_exactly,
)
from jmodels_cli.errors import JModelsError
from jmodels_cli.options import CONSTRAINTS, constraint_of

if TYPE_CHECKING:
    from jmodels_cli.chat.templates import Chat, ChatFormat
    from jmodels_cli.files.pictures import Picture


class Said(NamedTuple):
    text: str
    pictures: list["Picture"]


@click.command()
@model_argument()
@click.argument("words", type=TEXT, metavar="[PROMPT]...", nargs=-1)
@click.option("-p", "--prompt", type=TEXT, help="The prompt, instead of PROMPT.")
@file_option
@click.option(
    "--image",
    "images",
    metavar="PATH",
    multiple=True,
    help="Show the model this picture, before the prompt. May be repeated.",
)
@click.option("--raw", is_flag=True, help="Use no chat template, and parse control tokens.")
@click.option(
    "--show-prompt", is_flag=True, help="Print the prompt as the model gets it, and stop."
)
@generation_options
@click.option(
    "--choice",
    "choices",
    type=TEXT,
    multiple=True,
    help="Answer with this text or another --choice. --json gives the probability of each.",
)
@click.option(
    "--regex", type=TEXT, metavar="RE", help="Answer with a text that this matches whole."
)
@click.option("--grammar", metavar="FILE", help="Answer within this GBNF or Lark grammar.")
@template_options
@json_option
@compute_options()
def run(
    model: str,
    words: tuple[str, ...],
    prompt: str | None,
    files: tuple[str, ...],
    images: tuple[str, ...],
    system: str | None,
    raw: bool,
    show_prompt: bool,
    think: bool | None,
    quiet: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer a prompt.

    The answer goes to stdout, and the speeds to stderr. The prompt follows the text of --file, or
    of piped stdin if there is no --file.

    \b
    Examples:
      jmodels run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
      cat notes.txt | jmodels run model.gguf "Summarize this."
      jmodels run HuggingFaceTB/SmolVLM-256M-Instruct --image sign.png "What does it say?"
    """
    if raw and (system, think, options["template"]) != (None, None, None):
        raise click.UsageError(
            "--system, --think and --chat-template need the chat template, which --raw turns off"
        )
    options["choices"] = options["choices"] or None
    if sum(options[name] is not None for name in CONSTRAINTS) > 1:
        raise click.UsageError("give only one of --json-schema, --choice, --regex and --grammar")
    constraint_is_piped = is_stdin(options["json_schema"] or options["grammar"] or "")
    text = _joined(words, has_files=bool(files or images))
    pictures, files = gather_pictures(images, files)
    uses_stdin = not (constraint_is_piped or any(map(is_stdin, images)))
    if pictures and text is None and prompt is None:
        text = ""
    try:
        whole_prompt = gather_prompt(text, prompt, files, raw, uses_stdin)
    except click.UsageError:
        from jmodels_cli.store.resolving import parse_name

        parse_name(model)  # A wrong name is the first thing to mend.
        raise
    if not raw:
        from jmodels_cli.system.sandbox import started_early

        click.get_current_context().with_resource(started_early("templates"))
    message = Said(whole_prompt, pictures)
    if show_prompt:
        show_exactly(_rendered(model, message, raw, system, think, options))
        return
    if options["grammar"] is not None:
        options["grammar"] = read_text(options["grammar"])
    options["caches_on_disk"] = "prompts"
    loaded, chosen = load(model, quiet, options)

    from jmodels_cli.generation.loop import Generation

    with _unwinding_on_sigterm(), closing(loaded):
        chat = None if raw else _chat(loaded.chat_format, message, system, think, chosen)
        if chat:
            start = loaded.chat_format.encode(chat)
        else:
            start = loaded.plain_prompt(whole_prompt, raw, pictures)
        generation = Generation(loaded, start, chosen)
        if not (chat or raw):
            note("the model has no chat template, so it continues the prompt")
            if think is not None:
                note("--think and --no-think change nothing without a chat template")

        printer = ReplyPrinter(quiet)
        generation.prefill()
        while not generation.finish_reason:
            for part in generation.step():
                if not as_json:
                    printer.show(part)
        printer.finish(ends_line=not as_json)
        result = generation.result()
    if as_json:
        click.echo(json.dumps(asdict(result)))
    show_ending(result, chosen, loaded.context.size, quiet)


def _joined(words: tuple[str, ...], has_files: bool) -> str | None:
    """A prompt needs no quotes. But after `-f *.txt`, the other files would pass for its words."""
    if has_files and len(words) > 1 and (names := list(filter(os.path.isfile, words))):
        raise click.UsageError(f"give {names[0]} its own --file or --image, or quote the prompt")
    return " ".join(words) if words else None


def _chat(
    chat_format: "ChatFormat",
    said: Said,
    system: str | None,
    think: bool | None,
    options: Mapping[str, Any],
) -> "Chat | None":
    from jmodels_cli.chat.messages import Message, user_message
    from jmodels_cli.chat.templates import Chat

    if not chat_format.available:
        if system is not None:
            raise JModelsError("--system needs a chat template, and the model has none")
        return None
    messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    messages.append(user_message(*said))
    return Chat(messages, think=think, constrains_answer=constraint_of(options) is not None)


def _rendered(
    model: str,
    said: Said,
    raw: bool,
    system: str | None,
    think: bool | None,
    options: Mapping[str, Any],
) -> str:
    """It reads no weights, and shows a prompt even if that would not fit the context."""
    from jmodels_cli.chat.pictures import MARK, mark
    from jmodels_cli.chat.templates import ChatFormat, Context
    from jmodels_cli.files.adapters import open_adapter
    from jmodels_cli.store.resolving import open_model
    from jmodels_cli.tokenizer import Tokenizer
    from jmodels_cli.tokenizer.vocabulary import unescape

    file = open_model(model, "tokenize", overrides=options["override_key"])
    adapter = open_adapter(options["lora"], options["lora_scale"], file)
    keys = file.metadata
    chosen = options["date"], options["template"] or (adapter.template if adapter else None)
    with closing(ChatFormat(keys, Tokenizer(keys), Context(sys.maxsize), *chosen)) as chat_format:
        chat = None if raw else _chat(chat_format, said, system, think, options)
        marks = "".join(map(mark, range(len(said.pictures))))
        text = chat_format.render(chat)[0] if chat else marks + said.text
    return unescape(MARK.sub("[picture]", text))[0]


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Lets a prompt that `timeout` cuts short reach the prompt cache before the process ends."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except SystemExit:
        signal.signal(signal.SIGTERM, before)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
