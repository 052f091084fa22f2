"""The middleware for `--root-path`: the prefix under which a reverse proxy publishes the server."""

from collections.abc import Awaitable, Sequence
from urllib.parse import quote

from starlette.datastructures import URL, MutableHeaders
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class RootPathMiddleware:
    """Removes the prefix from a request's path, unless the proxy has, and adds it to redirects.

    It runs before all else, so that the check of the key, the format of errors and the router see
    one path. ASGI's own `root_path` would leave each of them to remove the prefix.
    """

    def __init__(self, app: ASGIApp, root_path: str, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._root_path = root_path
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._has_prefix(scope):
            scope = {**scope, "path": scope["path"].removeprefix(self._root_path)}

        def send_with_prefix(message: Message) -> Awaitable[None]:
            if message.get("status") == 307:  # the router's answer to a trailing slash
                headers = MutableHeaders(scope=message)
                headers["location"] = self._public_location(URL(headers["location"]))
            return send(message)

        await self._app(scope, receive, send_with_prefix)

    def _has_prefix(self, scope: Scope) -> bool:
        if not scope["path"].startswith(f"{self._root_path}/"):
            return False
        # Under the root path /v1, the path /v1/models has already lost its prefix.
        return all(route.matches(scope)[0] is Match.NONE for route in self._routes)

    def _public_location(self, url: URL) -> str:
        """Returns a URL with the prefix, and with no host, since only the proxy knows its own."""
        return str(url.replace(scheme="", netloc="", path=quote(self._root_path) + url.path))
