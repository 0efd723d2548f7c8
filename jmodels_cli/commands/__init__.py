"""The command line. A command imports the engine only when it runs, which keeps --help quick."""

import gc
import logging
import os
import sys
from typing import Any

import click

from jmodels_cli import __version__
from jmodels_cli.commands import (
    batch,
    bench,
    chat,
    convert,
    info,
    models,
    perplexity,
    run,
    serve,
    tokenize,
    verify,
)
from jmodels_cli.errors import JModelsError, one_line
from jmodels_cli.reporting import log

INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except JModelsError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` wants
        except OSError as error:
            raise click.ClickException(one_line(str(error))) from error
        except MemoryError:
            raise click.ClickException("out of memory") from None
        except KeyboardInterrupt:
            click.echo(err=True)
            sys.exit(INTERRUPTED)


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            click.echo(f"Note: {message}", err=True)


@click.group(
    cls=_Commands,
    commands=[
        run.run,
        chat.chat,
        serve.serve,
        batch.batch,
        models.pull,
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

    MODEL is a GGUF file, a folder with a safetensors model, or a Hugging Face name such as
    owner/repo or owner/repo:Q8_0.

    \b
    Example:
      jmodels run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
    """
    # We never call BLAS, whose threads would spin on our cores as NumPy starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and no garbage.
    gc.set_threshold(100_000)
    log.handlers = [_Notices()]
    log.setLevel(logging.WARNING)
