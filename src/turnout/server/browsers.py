"""Keeps web pages from using the server through a visitor's browser.

CORS alone only hides the reply. A page can still POST a form, or point its own name at 127.0.0.1
(DNS rebinding) and read everything. The first shows in the Origin header and the second in the Host
header. Other clients send no Origin.
"""

import ipaddress
import socket

from starlette.datastructures import Headers
from yarl import URL

from turnout.server.errors import ApiError
from turnout.server.settings import ServerConfig

_WILDCARD = "*"
# No public DNS can point these names anywhere. Containers reach their host by the last two.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class BrowserCheck:
    """Checks a request's Host and Origin headers against the server's settings."""

    def __init__(self, config: ServerConfig) -> None:
        self._allowed_origins = config.allowed_origins
        self._allowed_hosts = {_parse_allowed_host(entry) for entry in config.allowed_hosts}
        self._allowed_hosts.add(config.host.lower())
        # On other interfaces, clients rightly use names that the server cannot know.
        self._checks_host = bool(config.allowed_hosts) or _listens_on_loopback(config)

    def check(self, headers: Headers) -> None:
        """Raises a 403 if the request is addressed to a foreign name or sent by a foreign page."""
        host = headers.get("host")
        if host is not None and self._checks_host and not self._is_allowed_host(host):
            message = (
                f"this server does not answer to the host {host[:200]!r}; "
                "--allowed-hosts can add it"
            )
            raise ApiError(403, message, code="host_not_allowed")
        origin = headers.get("origin")
        if origin is not None and not self._is_allowed_origin(origin, host):
            message = (
                f"pages from {origin[:200]!r} may not call this server; "
                "--allowed-origins can add them"
            )
            raise ApiError(403, message, code="origin_not_allowed")

    def _is_allowed_origin(self, origin: str, host: str | None) -> bool:
        if origin in self._allowed_origins or _WILDCARD in self._allowed_origins:
            return True
        if host is None:
            return False
        is_same_origin = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        return is_same_origin and self._is_allowed_host(host)

    def _is_allowed_host(self, host: str) -> bool:
        name = _host_name(host)
        if name in self._allowed_hosts or _WILDCARD in self._allowed_hosts:
            return True
        if name in _LOCAL_NAMES or name.endswith(".localhost"):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified


def _listens_on_loopback(config: ServerConfig) -> bool:
    try:
        *_, socket_address = socket.getaddrinfo(config.host, config.port, config.address_family)[0]
    except OSError as error:
        raise config.listen_error(error) from error
    return ipaddress.ip_address(socket_address[0]).is_loopback


def _parse_allowed_host(entry: str) -> str:
    if entry == _WILDCARD:
        return entry
    name = _host_name(entry)
    if not name:
        raise ValueError(f"allowed_hosts takes hosts, such as llm.example.com, or *, not {entry!r}")
    return name


def _host_name(authority: str) -> str:
    """Returns the name or address in `host[:port]` in lower case, or "" for any other text."""
    if set(authority) & set("/\\*@?#, "):
        return ""
    try:
        name = URL(f"//{authority}").raw_host or ""
    except ValueError:
        return ""
    return name.removesuffix(".")
