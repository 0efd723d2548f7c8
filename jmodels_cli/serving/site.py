"""The chat page, which is the plain files of `page/`. They hold no secret, so they need no key."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# Only the page's own scripts run, no string can become markup, and nothing reaches another host.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}
GREETING = "jmodels is running. Open this address in a browser to chat.\n"


def routes() -> list[Route]:
    folder = files("jmodels_cli.serving") / "page"
    contents = {f"/page/{file.name}": file.read_bytes() for file in folder.iterdir()}
    contents["/"] = contents.pop("/page/index.html")

    async def respond(request: Request) -> Response:
        path = request.scope["path"]
        if path == "/" and "text/html" not in request.headers.get("accept", ""):
            return PlainTextResponse(GREETING, headers=HEADERS)
        kind = "html" if path == "/" else path.rpartition(".")[2]
        return Response(contents[path], headers=HEADERS, media_type=TYPES.get(kind))

    return [Route(path, respond) for path in contents]
