"""The dashboard's files, served as they are. The page gets all its data from the ordinary API."""

from importlib.resources import files
from pathlib import PurePath

from trio_nsqd.http.messages import Request, Response
from trio_nsqd.node import Node

_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS = (
    "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'\r\n"
    "Cache-Control: no-cache\r\n"
)

# Each file has a route of its own, so no part of a request ever names a file.
FILES = {
    "/" if file.name == "index.html" else f"/dashboard/{file.name}": (file.read_bytes(), content_type)
    for file in (files("trio_nsqd.http") / "dashboard").iterdir()
    if (content_type := _CONTENT_TYPES.get(PurePath(file.name).suffix))
}


async def serve(_: Node, request: Request) -> Response:
    content, content_type = FILES[request.path]
    return Response(content, content_type, headers=_HEADERS)
