"""The routes, and the socket that they are served on."""

import signal
import socket
import time
from dataclasses import dataclass

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from jmodels_cli.errors import JModelsError
from jmodels_cli.loaded_model import LoadedModel
from jmodels_cli.protocol.errors import ApiError
from jmodels_cli.protocol.routes import ROUTES
from jmodels_cli.server.exchange import Completions
from jmodels_cli.server.guards import Guards, is_loopback, json_response


@dataclass(frozen=True)
class Service:
    name: str
    parallel: int
    queue: int
    api_key: str | None
    origins: tuple[str, ...]


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:
        raise JModelsError(f"cannot listen on {host} port {port}: {error}") from None


def serve(model: LoadedModel, service: Service, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests that were accepted finish."""
    app = _app(model, service, checks_host=is_loopback(listener.getsockname()[0]))
    config = uvicorn.Config(app, log_level="error", lifespan="off", ws="none", server_header=False)
    # uvicorn raises the signal again once it is done, and a clean stop is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    (server := uvicorn.Server(config)).run([listener])


def _app(model: LoadedModel, service: Service, checks_host: bool) -> ASGIApp:
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jmodels",
    }

    def constant(path: str, body: object) -> Route:
        async def respond(request: Request) -> Response:
            return json_response(body)

        return Route(path, respond)

    async def refuse(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else 500
        reason = error.detail if isinstance(error, HTTPException) else "the server has a fault"
        return json_response(
            ApiError(f"{request.method} {request.url.path}: {reason}", status=status).body(), status
        )

    completions = Completions(model, service.name, service.parallel, service.queue)
    routes = [
        constant("/health", {"status": "ok"}),
        constant("/v1/models", {"object": "list", "data": [card]}),
        constant("/v1/models/{name:path}", card),
        *(Route(path, completions, methods=["POST"]) for path in ROUTES),
    ]
    routed = Starlette(routes=routes, exception_handlers={HTTPException: refuse, Exception: refuse})
    app: ASGIApp = Guards(routed, checks_host, service.api_key)
    if service.origins:  # outermost, since a browser's preflight has no key
        app = CORSMiddleware(app, service.origins, ["GET", "POST"], ["*"])
    return app
