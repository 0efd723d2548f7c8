import platform
from pathlib import Path
from typing import Any

import click

from jmodels_cli.commands.helpers.options import compute_options, load_options, model_argument
from jmodels_cli.commands.serve import public_name, require_extra, serving_options
from jmodels_cli.errors import JModelsError


@click.command()
@model_argument()
@click.argument("source", metavar="IN.jsonl", type=click.Path(path_type=Path))
@click.option(
    "--output",
    required=True,
    metavar="OUT.jsonl",
    type=click.Path(path_type=Path),
    help="The file for the answers. If it already has some, the job does the rest.",
)
@click.option(
    "--ray",
    "address",
    metavar="ADDRESS",
    help="Run on the Ray cluster at this address, or auto for this machine's.",
)
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="The number of copies of the model on the cluster. Default: one for each node.",
)
@serving_options
@compute_options()
def batch(
    model: str,
    source: Path,
    output: Path,
    address: str | None,
    workers: int | None,
    parallel: int,
    truncate: bool,
    **options: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format.

    A line that fails gets an error row, and the job goes on. Running the same command again keeps
    the answers, and does the lines that failed or were not reached.

    \b
    Examples:
      jmodels batch model.gguf requests.jsonl --output answers.jsonl
      jmodels batch owner/repo requests.jsonl --output answers.jsonl --ray auto
    """
    if workers and address is None:
        raise click.UsageError("--workers needs --ray")
    if address is not None:
        if platform.system() == "Windows":
            raise JModelsError("--ray does not work on Windows; leave it out, or use WSL")
        require_extra("ray", "ray")

    from jmodels_cli.serving.batch import Executor, WorkerOptions, execute_locally, run_job

    execute: Executor = execute_locally
    if address is not None:
        from jmodels_cli.serving.cluster import Cluster

        execute = Cluster(address, workers).execute
    for name in "draft", "lora", "mmproj":
        if options[name]:
            options[name] = _location(options[name])
    worker = WorkerOptions(
        _location(model), public_name(model), parallel, load_options(options), truncate
    )
    done = run_job(source, output, worker, execute)
    summary = (
        f"{output} has {done.rows} rows, {done.new_rows} of them new; {done.errors} are errors"
    )
    if done.errors:
        summary += ", which the same command tries again"
    click.echo(summary, err=True)


def _location(model: str) -> str:
    """Workers on a cluster start in folders of their own."""
    return str(Path(model).absolute()) if Path(model).exists() else model
