"""What every HTTP request passes on its way in and out: the guards, error shapes and the log."""

import hmac
import ipaddress
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jmodels_cli.reporting import log_line
from jmodels_cli.serving.metrics import Metrics
from jmodels_cli.serving.protocol import ApiError, encode_json
from jmodels_cli.serving.routes import ROUTES, protocol_of

ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
# A message says what is wrong before it quotes anything, and what it quotes may be a user's text.
_QUOTATION = re.compile(r""": |, not | [("']""")


def error_response(scope: Scope, error: ApiError) -> Response:
    """Answers in the shape of the client's API, and notes the error for the log."""
    scope["error"] = error
    body = protocol_of(scope["path"], Headers(scope=scope)).error_body(error)
    return Response(
        encode_json(body), error.status, ERROR_HEADERS.get(error.status), "application/json"
    )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def host_name(header: str) -> str:
    """Returns the name in a Host header or a URL, in lower case and with no port."""
    with suppress(ValueError):
        return urlsplit(header if "//" in header else f"//{header}").hostname or ""
    return ""


def _is_public_name(host: str) -> bool:
    """Says whether a stranger could own the name, and so point it at this machine."""
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    return "." in host and not host.endswith((".local", ".localhost"))


@dataclass(frozen=True)
class Guards:
    """Checks the Host and Origin headers and the API key before a request reaches its route."""

    app: ASGIApp
    is_on_loopback: bool
    hosts: Collection[str]  # These are the server's own names, beside loopback.
    origins: Collection[str]
    api_key: str | None
    open_paths: Collection[str]  # These need no key.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        app = self.app
        try:
            self._check_host(headers)
            if scope["method"] not in ("GET", "HEAD"):  # Those start no work.
                self._check_origin(headers)
            if scope["path"] not in self.open_paths:
                self._check_key(headers)
        except ApiError as error:
            app = error_response(scope, error)
        await app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """A web page can point a name of its own at 127.0.0.1, and then read our answers."""
        host = host_name(headers.get("host", ""))
        if self.is_on_loopback and not (is_loopback(host) or host in self.hosts):
            raise ApiError(
                "the Host header must name this machine's loopback; to accept this one, start the "
                f"server with --allow-host {host[:253] or 'NAME'}",
                status=403,
            )

    def _check_origin(self, headers: Headers) -> None:
        """CORS only hides the answer from a foreign page. Its browser still sends a POST of a form
        or of plain text, with no preflight."""
        origin = headers.get("origin")
        if origin is None or origin in self.origins or "*" in self.origins:
            return
        scheme, _, address = origin.lower().partition("://")
        host = host_name(address)
        if address and scheme not in ("http", "https"):
            # Desktop apps and browser extensions have schemes of their own. A browser sends JSON
            # for one only if it has been given access, or after a preflight.
            if headers.get("content-type", "").lower().startswith("application/json"):
                return
        elif host in self.hosts:
            return
        elif _is_same_origin(address, headers):
            # Under DNS rebinding, a stranger's page is of our origin. It has no TLS and no key.
            if scheme == "http" and self.api_key is None and _is_public_name(host):
                raise ApiError(
                    "the page's host is not known to be this server: to accept it, start the "
                    f"server with --allow-host {host[:253]}",
                    status=403,
                )
            return
        raise ApiError(
            "the request comes from a page of another origin: to accept it, start the server with "
            f"--cors-origin {origin[:300]}",
            status=403,
        )

    def _check_key(self, headers: Headers) -> None:
        if self.api_key is None:
            return
        keys = [headers.get("x-api-key", "")]
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            keys.append(bearer)
        expected = self.api_key.encode()
        if not any(hmac.compare_digest(key.strip().encode("latin-1"), expected) for key in keys):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")


def _is_same_origin(address: str, headers: Headers) -> bool:
    """A proxy may rewrite the Host header, but no page can forge Sec-Fetch-Site."""
    if not address:
        return False
    is_vouched_for = headers.get("sec-fetch-site") == "same-origin"
    return is_vouched_for or address == headers.get("host", "").lower()


class AccessLog:
    """Writes a line to stderr as each request ends, and counts it. The app leaves the name of its
    `model`, its `job` and any `error` in the scope."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()
        status = 499
        is_answered = False

        async def watch(message: Message) -> None:
            nonlocal status, is_answered
            status = message.get("status", status)
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            seconds = time.monotonic() - start
            parts = [f"{scope['method']} {scope['path'][:200]} {status} in {seconds:.2f} s"]
            if model := scope.get("model", ""):
                parts.append(model)
            if scope["path"] in ROUTES:
                self._metrics.count_request(model, scope["path"], status, seconds)
            if (job := scope.pop("job", None)) and job.tokens:
                parts.append(f"prompt {job.tokens['prompt']} tokens, {job.tokens['cached']} cached")
                parts[-1] += _rate(job.rates[0])
            if job and job.tokens and job.TASK == "generate":
                parts.append(f"reply {job.tokens['completion']} tokens{_rate(job.rates[1])}")
            parts += job.notes if job else []
            if error := scope.pop("error", None):
                parts.append(_QUOTATION.split(str(error), maxsplit=1)[0][:200])
            elif not is_answered:
                parts.append("the connection was closed")
            log_line(" | ".join(parts))


def _rate(tokens_per_s: float | None) -> str:
    return f", {tokens_per_s:.1f} tokens/s" if tokens_per_s else ""
