"""Keeps web pages from using the server through a visitor's browser.

CORS alone only hides the reply: a page can still POST a form, or point its own name at 127.0.0.1 (DNS rebinding) and
read everything. The first shows in the Origin header and the second in the Host header. Other clients send no Origin.
"""

import ipaddress
import socket
from contextlib import suppress

from starlette.datastructures import Headers
from yarl import URL

from turnout.server.errors import ApiError
from turnout.server.settings import ServerConfig

ANY = "*"
# No public DNS can point these names anywhere. Containers reach their host by the last two.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class BrowserCheck:
    def __init__(self, config: ServerConfig) -> None:
        self._origins = config.allowed_origins
        self._hosts = {_allowed_host(entry) for entry in config.allowed_hosts}
        self._hosts.add(config.host.lower())
        # On other interfaces, clients rightly use names that the server cannot know.
        self._checks_host = bool(config.allowed_hosts) or _listens_on_loopback(config)

    def check(self, headers: Headers) -> None:
        """Raises a 403 for a request that comes from a foreign page, or is addressed to a foreign name."""
        host = headers.get("host")
        if host is not None and self._checks_host and not self._is_own(host):
            message = f"this server does not answer to the host {host[:200]!r}; --allowed-hosts can add it"
            raise ApiError(403, message, code="host_not_allowed")
        origin = headers.get("origin")
        if origin is None or origin in self._origins or ANY in self._origins:
            return
        same_origin = host is not None and origin.lower() in (
            f"http://{host.lower()}",
            f"https://{host.lower()}",
        )
        if not (same_origin and self._is_own(host or "")):
            message = f"pages from {origin[:200]!r} may not call this server; --allowed-origins can add them"
            raise ApiError(403, message, code="origin_not_allowed")

    def _is_own(self, host: str) -> bool:
        name = _host_name(host)
        if ANY in self._hosts or name in self._hosts:
            return True
        if name in _LOCAL_NAMES or name.endswith(".localhost"):
            return True
        with suppress(ValueError):
            address = ipaddress.ip_address(name)
            return address.is_loopback or address.is_unspecified
        return False


def _listens_on_loopback(config: ServerConfig) -> bool:
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        address = socket.getaddrinfo(config.host, config.port, family)[0][4][0]
    except OSError as error:
        raise ValueError(
            f"cannot listen on {config.host} port {config.port}: {error.strerror}"
        ) from error
    return ipaddress.ip_address(address).is_loopback


def _allowed_host(entry: str) -> str:
    if entry == ANY:
        return entry
    name = _host_name(entry)
    if not name:
        raise ValueError(f"allowed_hosts takes hosts, such as llm.example.com, or *, not {entry!r}")
    return name


def _host_name(authority: str) -> str:
    """Returns the name or address in `host[:port]`, in lower case. It is empty if the text has another form."""
    if set(authority) & set("/\\*@?#, "):
        return ""
    try:
        return (URL(f"//{authority}").raw_host or "").removesuffix(".")
    except ValueError:
        return ""
