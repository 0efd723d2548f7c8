import importlib.util
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from jmodels_cli.commands.helpers.options import (
    Command,
    compute_options,
    load_options,
    model_argument,
    number_option,
    picture_options,
    prompt_cache_option,
    speculation_options,
    template_options,
    together,
)
from jmodels_cli.commands.helpers.terminal import note
from jmodels_cli.errors import JModelsError
from jmodels_cli.options import DEFAULT_PARALLEL, MOST_PARALLEL


def serving_options(command: Command) -> Command:
    """Adds the options that `serve` and `batch` share."""
    parallel = click.option(
        "--parallel",
        type=click.IntRange(1, MOST_PARALLEL),
        metavar="N",
        default=DEFAULT_PARALLEL,
        show_default=True,
        help="The number of requests that a model works on at once.",
    )
    memory = number_option("kv_memory", metavar="MIB")
    truncate = click.option(
        "--truncate",
        is_flag=True,
        help="Cut texts that are too long to embed or rerank, unless a request says otherwise.",
    )
    shared = [
        parallel,
        memory,
        truncate,
        speculation_options,
        prompt_cache_option,
        template_options,
        picture_options,
    ]
    return together(shared)(command)


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise JModelsError(
            f"this needs {' and '.join(modules)}; run: pip install 'jmodels-cli[{extra}]'"
        )


def public_name(model: str) -> str:
    """Returns the name that responses give the model, which does not reveal its folder."""
    return Path(model).absolute().name if Path(model).exists() else model


@click.command()
@model_argument()
@model_argument("others", metavar="[MODEL]...", nargs=-1)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=8080,
    show_default=True,
    help="The port to listen on. 0 picks a free one.",
)
@click.option(
    "--api-key",
    envvar="JMODELS_API_KEY",
    metavar="KEY",
    help="Require this key on every route but /health. JMODELS_API_KEY also sets it.",
)
@click.option(
    "--cors-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let web pages from this origin call the API. May be repeated.",
)
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="Accept this Host header too, such as host.docker.internal. May be repeated.",
)
@click.option(
    "--parse-special",
    is_flag=True,
    help="Parse control tokens in the prompts of /v1/completions, unless a request says otherwise.",
)
@click.option(
    "--queue",
    type=click.IntRange(0),
    metavar="N",
    default=64,
    show_default=True,
    help="The number of requests that may wait for their turn. Further ones get a 429.",
)
@serving_options
@compute_options()
def serve(
    model: str,
    others: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    hosts: tuple[str, ...],
    parse_special: bool,
    queue: int,
    parallel: int,
    truncate: bool,
    **options: Any,
) -> None:
    """Serve the HTTP APIs of OpenAI and Anthropic.

    Requests run together, and each gets the answer that it would get alone. With several
    models, a request picks one by its name. Each is loaded on first use, and the one that has been
    idle longest is unloaded when memory is short. --draft, --lora and --chat-template apply to the
    first.

    \b
    Examples:
      jmodels serve model.gguf --port 8080
      jmodels serve model.gguf sentence-transformers/all-MiniLM-L6-v2
    """
    if api_key is not None and not (api_key.isascii() and api_key.strip() == api_key != ""):
        raise click.UsageError("--api-key must be ASCII, not empty, and with no space around it")
    require_extra("server", "starlette", "uvicorn")

    models = model, *others
    names = list(map(public_name, models))
    if twice := [name for name in names if names.count(name) > 1]:
        raise click.UsageError(f"two of the models have the name {twice[0]}")

    from jmodels_cli.serving import access, server
    from jmodels_cli.serving.catalog import Catalog

    settings = server.ServerOptions(parallel, queue, api_key, origins, hosts)
    named = dict(zip(names, models, strict=True))
    loading = load_options(options | {"caches_on_disk": "preambles"})
    with (
        server.listen(host, port) as listener,
        closing(Catalog(named, parse_special, loading, truncate)) as catalog,
    ):
        address, port = listener.getsockname()[:2]
        if not (api_key or access.is_loopback(address)):
            note(f"anyone who can reach {address} can use this server; set --api-key")
        host = f"[{address}]" if ":" in address else address
        click.echo(f"listening on http://{host}:{port}", err=True)
        server.serve(catalog, settings, listener)
