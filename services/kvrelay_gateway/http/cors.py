"""Lets the pages of some origins call the gateway from a browser."""

from collections.abc import Collection

from aiohttp import hdrs, web

PREFLIGHT_SECONDS = 600


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = {each.rstrip("/") for each in origins}

    def preflight(self, request: web.Request) -> web.Response | None:
        """Answers it, if the request is a preflight from such a page. Those carry no key."""
        if request.method != "OPTIONS" or not self._allows(request):
            return None
        headers = {
            hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST, DELETE",
            hdrs.ACCESS_CONTROL_ALLOW_HEADERS: request.headers.get(
                hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ""
            ),
            hdrs.ACCESS_CONTROL_MAX_AGE: str(PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add(hdrs.VARY, "Origin")
        if self._allows(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = request.headers[hdrs.ORIGIN]
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "X-Request-Id, Retry-After"

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get(hdrs.ORIGIN, "")
        return bool(origin) and origin.isascii() and not self._origins.isdisjoint((origin, "*"))
