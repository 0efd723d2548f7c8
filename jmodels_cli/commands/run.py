import json
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

import click

from jmodels_cli.commands.helpers.options import (
    compute_options,
    date_option,
    generation_options,
    json_option,
    load,
)
from jmodels_cli.commands.helpers.terminal import (
    TEXT,
    ReplyPrinter,
    file_option,
    gather_prompt,
    show_ending,
)
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import log


@click.command()
@click.argument("model")
@click.argument("text", type=TEXT, metavar="[PROMPT]", required=False)
@click.option("-p", "--prompt", type=TEXT, help="The prompt, instead of PROMPT.")
@file_option
@click.option("--raw", is_flag=True, help="Use no chat template, and parse control tokens.")
@generation_options
@date_option
@json_option
@compute_options()
def run(
    model: str,
    text: str | None,
    prompt: str | None,
    files: tuple[str, ...],
    system: str | None,
    raw: bool,
    think: bool | None,
    quiet: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer a prompt.

    The answer goes to stdout, and the speeds to stderr. The prompt follows the text of --file, or
    of piped stdin if there is neither --file nor --prompt.

    \b
    Examples:
      jmodels run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
      cat notes.txt | jmodels run model.gguf "Summarize this."
    """
    if raw and (system is not None or think is not None):
        raise click.UsageError("--system and --think need the chat template, which --raw turns off")
    whole_prompt = gather_prompt(text, prompt, files, raw)
    options["caches_on_disk"] = options["prompt_cache"]
    loaded, chosen = load(model, quiet, options)

    from jmodels_cli.chat.templates import Chat
    from jmodels_cli.generation.loop import Generation

    with _unwinding_on_sigterm(), closing(loaded):
        is_chat = loaded.chat_format.available and not raw
        if is_chat:
            messages = [] if system is None else [{"role": "system", "content": system}]
            messages.append({"role": "user", "content": whole_prompt})
            chat = Chat(messages, think=think, has_schema=chosen["json_schema"] is not None)
            start = loaded.chat_format.encode(chat)
        elif system is not None:
            raise JModelsError("--system needs a chat template, and the model has none")
        else:
            start = loaded.plain_prompt(whole_prompt, special=raw)
        generation = Generation(loaded, start, chosen)
        if not (is_chat or raw):
            log.warning("the model has no chat template, so it continues the prompt")
            if think is not None:
                log.warning("--think and --no-think change nothing without a chat template")

        printer = ReplyPrinter(quiet)
        generation.prefill()
        while not generation.finish_reason:
            for part in generation.step():
                if not as_json:
                    printer.show(part)
        printer.finish()
        result = generation.result()
    click.echo(json.dumps(asdict(result)) if as_json else "")
    show_ending(result, chosen["max_tokens"], loaded.context.size, quiet)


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
