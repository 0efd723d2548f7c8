"""The command line. A command imports the engine only when it runs, which keeps --help quick."""

import gc
import os
import sys
from collections import Counter
from typing import Any

import click

from jmodels_cli import __version__
from jmodels_cli.commands import (
    batch,
    bench,
    chat,
    convert,
    embed,
    info,
    models,
    perplexity,
    run,
    serve,
    tokenize,
    verify,
)
from jmodels_cli.commands.helpers.habits import hint
from jmodels_cli.commands.helpers.terminal import note
from jmodels_cli.errors import JModelsError, one_line
from jmodels_cli.system.streams import write_utf8_to_pipes

INTERRUPTED = 130


class _Commands(click.Group):
    def main(self, *arguments: Any, **settings: Any) -> Any:
        """On Windows, click would expand `*`, `~` and `$NAME` in a prompt."""
        write_utf8_to_pipes()
        settings["windows_expand_args"] = False
        return super().main(*arguments, **settings)

    def resolve_command(
        self, context: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not (command := self.get_command(context, args[0])):
            context.meta["hint"] = hint(args[:1], own=self.commands)
        else:
            own = (flag for option in command.params for flag in option.opts)
            context.meta["hint"] = hint((word for word in args if word.startswith("-")), own)
        name, command, rest = super().resolve_command(context, args)
        if command and not context.resilient_parsing:
            parser = command.make_parser(click.Context(command, context, name))
            values, _, given = parser.parse_args(list(rest))
            # click reads -hf as -h, and would print the help.
            if context.meta["hint"] and _asks_for_help(given) and not {"-h", "--help"} & {*rest}:
                raise click.UsageError(context.meta["hint"])
            if not values.get("quiet"):
                _note_repeats(given)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        """Runs a command, and turns each failure that a user can cause into one line."""
        from jmodels_cli.reporting import show_notices

        show_notices(lambda message: click.echo(f"Note: {message}", err=True))
        try:
            return super().invoke(context)
        except (click.UsageError, JModelsError) as error:
            if advice := context.meta.get("hint"):
                raise click.UsageError(advice) from error
            if isinstance(error, click.UsageError):
                raise
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click then ends quietly, which `| head` expects.
        except OSError as error:
            raise click.ClickException(one_line(str(error))) from error
        except MemoryError:
            raise click.ClickException("out of memory") from None
        except KeyboardInterrupt:
            click.echo(err=True)
            sys.exit(INTERRUPTED)


def _asks_for_help(given: list[click.Parameter]) -> bool:
    return any("--help" in option.opts for option in given)


def _note_repeats(given: list[click.Parameter]) -> None:
    """Of an option that is given twice, click keeps the last value in silence. Scripts rely on that
    to override a setting, so it is no error, but nobody should lose a text unawares."""
    for option, count in Counter(given).items():
        takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
        if count > 1 and takes_one:
            name = next((flag for flag in option.opts if flag.startswith("--")), option.opts[0])
            note(f"{name} was given {count} times, and only the last value is used")


@click.group(
    cls=_Commands,
    commands=[
        run.run,
        chat.chat,
        embed.embed,
        embed.rerank,
        serve.serve,
        batch.batch,
        models.pull,
        models.pack,
        models.list_models,
        models.rm,
        bench.bench,
        verify.verify,
        perplexity.perplexity,
        tokenize.tokenize,
        info.info,
        convert.convert,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="jmodels")
def main() -> None:
    """Run GGUF language models on the CPU, with the same logits on every machine.

    MODEL is a GGUF file, a folder with a safetensors model, a Hugging Face name such as
    owner/repo or owner/repo:Q8_0, or the name of a model that Ollama has downloaded.

    \b
    Example:
      jmodels run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
    """
    # We never call BLAS, whose threads would spin on our cores as NumPy starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")  # It is Windows' usual state.
    # Imports make many objects and no garbage, so collecting often would only slow the start.
    gc.set_threshold(100_000)
