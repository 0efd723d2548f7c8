import json
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jmodels_cli.choices import DEFAULT_MAX_TOKENS
from jmodels_cli.commands.options import compute_options, json_option
from jmodels_cli.commands.text_input import file_option, read_text, stdin_is_piped
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import log

if TYPE_CHECKING:
    from jmodels_cli import Model, Result, Stream


@click.command()
@click.argument("model")
@click.argument("text", metavar="[PROMPT]", required=False)
@click.option("-p", "--prompt", help="The prompt, instead of PROMPT.")
@file_option
@click.option(
    "-n",
    "--max-tokens",
    type=click.IntRange(0),
    metavar="N",
    default=DEFAULT_MAX_TOKENS,
    show_default=True,
    help="The most tokens to generate.",
)
@click.option("--system", help="A system message.")
@click.option("--raw", is_flag=True, help="Use no chat template, and parse control tokens.")
@click.option("--stop", multiple=True, help="Stop before this text. May be repeated.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn.")
@click.option(
    "--temp",
    type=click.FloatRange(0, 100),
    metavar="X",
    default=0,
    help="Temperature. Default: 0, which is greedy.",
)
@click.option(
    "--top-k",
    type=click.IntRange(0),
    metavar="N",
    default=0,
    help="Sample from the N likeliest tokens; 0 for all.",
)
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1),
    metavar="X",
    default=1,
    help="Sample from the fewest tokens that have probability X.",
)
@click.option(
    "--min-p",
    type=click.FloatRange(0, 1),
    metavar="X",
    default=0,
    help="Skip tokens less than X times as likely as the best.",
)
@click.option(
    "--repeat-penalty",
    type=click.FloatRange(0.01, 100),
    metavar="X",
    default=1,
    help="Penalize the last 64 tokens; 1 for none.",
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Makes sampling repeatable.")
@click.option("-q", "--quiet", is_flag=True, help="Print no progress, notices or speeds.")
@json_option
@compute_options()
def run(
    model: str,
    text: str | None,
    prompt: str | None,
    file: str | None,
    system: str | None,
    raw: bool,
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
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw turns off")
    whole_prompt = _gather_prompt(text, prompt, file, raw)
    if quiet:
        log.setLevel(logging.ERROR)

    from jmodels_cli.engine.memory import expect_weights

    with suppress(OSError):  # a hub name has no size yet
        expect_weights(Path(model).stat().st_size)

    from jmodels_cli.generation import Options
    from jmodels_cli.model import Model

    generation = {name: options.pop(name) for name in Options.__optional_keys__}
    with Model.load(model, **options) as loaded:
        stream = _start(loaded, whole_prompt, system, raw, generation)
        if not as_json:
            for piece in stream:
                click.echo(piece.encode(), nl=False)
        result = stream.result()
    click.echo(json.dumps(asdict(result)) if as_json else "")

    if result.finish_reason == "length":
        full = len(result.token_ids) < generation["max_tokens"]
        cause = "the context is full" if full else "that is --max-tokens"
        log.warning("stopped after %d tokens: %s", len(result.token_ids), cause)
    if not quiet:
        click.echo(_closing_line(result), err=True)


def _gather_prompt(text: str | None, prompt: str | None, file: str | None, raw: bool) -> str:
    if text is not None and prompt is not None:
        raise click.UsageError("give the prompt once: as PROMPT or with --prompt")
    if file is None and prompt is None and stdin_is_piped():
        file = "-"
    document, question = "" if file is None else read_text(file), text or prompt or ""
    if not document and text is None and prompt is None:
        raise click.UsageError("there is no prompt; give PROMPT, --prompt, --file or piped text")
    if raw or not (document and question):
        return document + question
    return document.rstrip("\n") + "\n\n" + question


def _start(
    model: "Model", prompt: str, system: str | None, raw: bool, options: dict[str, Any]
) -> "Stream":
    if raw:
        return model.generate(model.tokenize(prompt, special=True), **options)
    if model.has_chat_template:
        messages = [] if system is None else [{"role": "system", "content": system}]
        return model.chat([*messages, {"role": "user", "content": prompt}], **options)
    if system is not None:
        raise JModelsError("--system needs a chat template, and the model has none")
    stream = model.generate(prompt, **options)
    log.warning("the model has no chat template, so it continues the prompt")
    return stream


def _closing_line(result: "Result") -> str:
    def rate(tokens_per_s: float | None) -> str:
        return "" if tokens_per_s is None else f" at {tokens_per_s:.1f} tokens/s"

    parts = [
        f"prefill {result.prompt_tokens} tokens{rate(result.prefill_tokens_per_s)}",
        f"decode {len(result.token_ids)} tokens{rate(result.decode_tokens_per_s)}",
        f"{result.isa}, {result.threads} thread{'s' * (result.threads > 1)}",
    ]
    return " | ".join(parts if result.seed is None else [*parts, f"seed {result.seed}"])
