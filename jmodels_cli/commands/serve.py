import gc
import importlib.util
import math
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from jmodels_cli.options import DEFAULT_KEEP_ALIVE, DEFAULT_PARALLEL, MOST_PARALLEL

if TYPE_CHECKING:
    from jmodels_cli.generation.load_options import LoadOptions
    from jmodels_cli.serving.listings import Library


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
@model_argument("models", metavar="[MODEL]...", nargs=-1)
@click.option(
    "--models-dir",
    "folders",
    multiple=True,
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Offer the GGUF files in this folder too, even those that come later. May be repeated.",
)
@click.option(
    "--config",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Offer the names in this TOML file too, each with its system message and options.",
)
@click.option(
    "--keep-alive",
    metavar="SECONDS",
    help="Unload a model that has been idle for this long, or with -1 never. "
    f"Default: {DEFAULT_KEEP_ALIVE}, and never for a MODEL that is named here.",
)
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
    help="Require this key on every route but /health and the page. JMODELS_API_KEY also sets it.",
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
    models: tuple[str, ...],
    folders: tuple[Path, ...],
    config: Path | None,
    keep_alive: str | None,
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
    """Serve a chat page, and the APIs of OpenAI, Anthropic and Ollama.

    With no MODEL, it offers all that `jmodels list` shows. A request picks a model by its name,
    and gets the answer that it would get alone. Each model is loaded on first use, and unloaded
    after --keep-alive, or sooner if memory is short. --draft, --lora, --mmproj and --chat-template
    apply to the first MODEL.

    \b
    Examples:
      jmodels serve
      jmodels serve model.gguf --port 8080
      jmodels serve --models-dir ~/models --config models.toml --port 11434
    """
    if api_key is not None and not (api_key and api_key.isascii() and api_key == api_key.strip()):
        raise click.UsageError("--api-key must be ASCII, not empty, and with no space around it")
    toml = ["tomli"] if sys.version_info < (3, 11) else []
    require_extra("server", "starlette", "uvicorn", "prometheus_client", *toml)
    names = list(map(public_name, models))
    if twice := [name for name in names if names.count(name) > 1]:
        raise click.UsageError(f"two of the models have the name {twice[0]}")
    loading = load_options(options | {"caches_on_disk": "preambles"})
    if not models and loading != loading.for_other_models():
        raise click.UsageError(
            "--draft, --lora, --mmproj and --chat-template need a MODEL, or its table in --config"
        )

    from jmodels_cli.serving import access, server
    from jmodels_cli.serving.catalog import Catalog
    from jmodels_cli.serving.config import configured
    from jmodels_cli.serving.endpoint import EndpointOptions
    from jmodels_cli.system.resources import use_one_heap

    use_one_heap()
    gc.freeze()  # The collection that follows each unloading then skips the modules.
    with server.listen(host, port) as listener:
        library = _library(dict(zip(names, models, strict=True)), folders, loading, keep_alive)
        if config:
            library.pin(configured(config, library))
        with closing(Catalog(library, answers_any_name=not config)) as catalog:
            address, port = listener.getsockname()[:2]
            if not (api_key or access.is_loopback(address)):
                note(f"anyone who can reach {address} can use this server; set --api-key")
            host = f"[{address}]" if ":" in address else address
            click.echo(f"listening on http://{host}:{port}", err=True)
            settings = EndpointOptions(parallel, queue, parse_special, truncate)
            server.serve(catalog, settings, server.Access(api_key, origins, hosts), listener)


def _library(
    named: dict[str, str], folders: tuple[Path, ...], options: "LoadOptions", keep_alive: str | None
) -> "Library":
    from jmodels_cli.serving.config import seconds_of
    from jmodels_cli.serving.listings import Library, Listing

    others = options.for_other_models()
    chosen = None if keep_alive is None else seconds_of(keep_alive)
    for_named = math.inf if chosen is None else chosen
    pinned = [
        Listing.named(name, source, options if index == 0 else others, for_named)
        for index, (name, source) in enumerate(named.items())
    ]
    usual = DEFAULT_KEEP_ALIVE if chosen is None else chosen
    return Library(pinned, others, usual, [f.absolute() for f in folders], has_store=not named)
