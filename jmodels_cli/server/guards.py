"""Who may ask."""

import hmac
import ipaddress
import json
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jmodels_cli.protocol.errors import ApiError

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Any, status: int = 200) -> Response:
    """As ASCII, since an error may quote half of a surrogate pair."""
    return Response(json.dumps(body), status, ERROR_HEADERS.get(status), "application/json")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guards:
    def __init__(self, app: ASGIApp, checks_host: bool, api_key: str | None) -> None:
        self._app, self._checks_host, self._api_key = app, checks_host, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope["path"], Headers(scope=scope))
        app = json_response(error.body(), error.status) if error else self._app
        await app(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        # A web page can point a name of its own at 127.0.0.1, and then read our answers.
        if self._checks_host and not is_loopback(_host_name(headers.get("host", ""))):
            return ApiError("the Host header must name this machine's loopback", status=403)
        if self._api_key is not None and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                return ApiError(
                    "the API key is missing or wrong", status=401, code="invalid_api_key"
                )
        return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
