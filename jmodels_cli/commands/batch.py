from contextlib import closing
from pathlib import Path
from typing import Any

import click

from jmodels_cli.commands.helpers.options import compute_options
from jmodels_cli.commands.helpers.serving import public_name, require_extra, serving_options
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import progress


@click.command()
@click.argument("model")
@click.argument("source", metavar="IN.jsonl", type=click.Path(path_type=Path))
@click.option(
    "--output",
    required=True,
    metavar="OUT.jsonl",
    type=click.Path(path_type=Path),
    help="Where the answers go. If it has some, the job goes on from there.",
)
@click.option("--ray", "address", metavar="ADDRESS", help="Run on this Ray cluster, such as auto.")
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="Copies of the model on the cluster. Default: one for each node.",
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
    **options: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format.

    A bad line gets an error row, and the rest go on. After a kill, the same command does the rest.

    \b
    Examples:
      jmodels batch model.gguf requests.jsonl --output answers.jsonl
      jmodels batch owner/repo requests.jsonl --output answers.jsonl --ray auto
    """
    if workers and address is None:
        raise click.UsageError("--workers needs --ray")
    if address is not None:
        require_extra("ray", "ray")
    if not source.is_file():  # it is read twice, so a pipe will not do
        raise JModelsError(f"{source} is not a file")

    from jmodels_cli.serving.batch import Output, Worker, read_lines

    with closing(Output(output, source)) as out:
        left = out.total - len(out.done)
        if left:
            lines = (line for line in read_lines(source) if line.id not in out.done)
            location = str(Path(model).absolute()) if Path(model).exists() else model
            loading = location, public_name(model), options
            if address is None:
                rows = Worker(*loading).answer_all(lines, parallel)
            else:
                from jmodels_cli.serving.cluster import Cluster

                rows = Cluster(address, workers, parallel, loading).answer_all(lines)
            with closing(rows), progress("answering", left, "request") as advance:
                for row in rows:
                    out.add(row)
                    advance(1)
    click.echo(
        f"{output} has {out.total} rows, {left} of them new; {out.failed} are errors", err=True
    )
