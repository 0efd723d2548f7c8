from contextlib import closing
from typing import Any

import click

from jmodels_cli.commands.helpers.options import compute_options
from jmodels_cli.commands.helpers.serving import public_name, require_extra, serving_options
from jmodels_cli.reporting import log


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=8080,
    show_default=True,
    help="0 takes any that is free.",
)
@click.option(
    "--api-key",
    envvar="JMODELS_API_KEY",
    metavar="KEY",
    help="Needed for all but /health. Also JMODELS_API_KEY.",
)
@click.option(
    "--cors-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let web pages from this origin call the API. May be repeated.",
)
@click.option(
    "--queue",
    type=click.IntRange(0),
    metavar="N",
    default=64,
    show_default=True,
    help="Requests that may wait. More get a 429.",
)
@serving_options
@compute_options()
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    queue: int,
    parallel: int,
    **options: Any,
) -> None:
    """Serve OpenAI's HTTP API.

    Requests run together, and each gets the answer that it would get alone.

    \b
    Example:
      jmodels serve model.gguf --port 8080
    """
    if api_key is not None and not (api_key.isascii() and api_key.strip() == api_key != ""):
        raise click.UsageError("--api-key must be ASCII, not empty, and with no space around it")
    require_extra("server", "starlette", "uvicorn")

    from jmodels_cli.generation.loaded_model import LoadedModel
    from jmodels_cli.serving import server as app
    from jmodels_cli.serving.server import is_loopback

    with app.listen(host, port) as listener, closing(LoadedModel.load(model, **options)) as loaded:
        address, port = listener.getsockname()[:2]
        if not (api_key or is_loopback(address)):
            log.warning("anyone who can reach %s can use this server; set --api-key", address)
        click.echo(
            f"listening on http://{f'[{address}]' if ':' in address else address}:{port}", err=True
        )
        app.serve(
            loaded, app.Service(public_name(model), parallel, queue, api_key, origins), listener
        )
