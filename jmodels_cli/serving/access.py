"""What every HTTP request passes on its way in and out: the guards, error shapes and the log."""

import hmac
import ipaddress
import re
import time
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jmodels_cli.reporting import log_line
from jmodels_cli.serving import anthropic_api
from jmodels_cli.serving.protocol import ApiError, encode_json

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
    is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(
        scope=scope
    )
    body = anthropic_api.error_body(error) if is_anthropic else error.body()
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


class Guards:
    """Checks the Host header and the API key before a request reaches its route. `hosts` are
    accepted beside loopback, and None accepts any."""

    def __init__(self, app: ASGIApp, hosts: Collection[str] | None, api_key: str | None) -> None:
        self._app, self._hosts, self._api_key = app, hosts, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope["path"], Headers(scope=scope))
        app = error_response(scope, error) if error else self._app
        await app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        # A web page can point a name of its own at 127.0.0.1, and then read our answers.
        host = host_name(headers.get("host", ""))
        if self._hosts is not None and not (is_loopback(host) or host in self._hosts):
            return ApiError(
                "the Host header must name this machine's loopback; to accept this one, start the "
                f"server with --allow-host {host[:253] or 'NAME'}",
                status=403,
            )
        if self._api_key is not None and path != "/health":
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = [bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
            expected = self._api_key.encode()
            if not any(
                hmac.compare_digest(key.strip().encode("latin-1"), expected) for key in keys
            ):
                message = "the API key is missing or wrong"
                return ApiError(message, status=401, code="invalid_api_key")
        return None


class AccessLog:
    """Writes a line to stderr as each request ends. The app leaves its `job` and any `error` in the
    scope."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, is_answered = time.monotonic(), 499, False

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
            if (job := scope.pop("job", None)) and job.tokens:
                parts.append(f"prompt {job.tokens['prompt']} tokens, {job.tokens['cached']} cached")
                parts[-1] += _rate(job.rates[0])
            if job and job.tokens and job.TASK == "generate":
                parts.append(f"reply {job.tokens['completion']} tokens{_rate(job.rates[1])}")
            if error := scope.pop("error", None):
                parts.append(_QUOTATION.split(str(error), maxsplit=1)[0][:200])
            elif not is_answered:
                parts.append("the connection was closed")
            log_line(" | ".join(parts))


def _rate(tokens_per_s: float | None) -> str:
    return f", {tokens_per_s:.1f} tokens/s" if tokens_per_s else ""
