"""Serves the page's files. They hold no data, so they need no key."""

from functools import partial
from importlib.resources import files

from aiohttp import web

# The page can load and call nothing but this gateway, and no string can become markup or code.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade would mix old modules with new
}
CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}

_FILES = {
    "/" if file.name == "index.html" else f"/dashboard/{file.name}": (file, CONTENT_TYPES[suffix])
    for file in (files(__package__) / "static").iterdir()
    if (suffix := file.name.rpartition(".")[2]) in CONTENT_TYPES
}
PAGE_PATHS = frozenset(_FILES)


def page_routes() -> list[web.RouteDef]:
    return [
        web.get(path, partial(_send, file.read_bytes(), content_type))
        for path, (file, content_type) in _FILES.items()
    ]


async def _send(body: bytes, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=HEADERS)
