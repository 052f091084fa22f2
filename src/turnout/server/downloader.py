"""Downloads the media that a chat names, from allowed hosts only."""

import asyncio
import ipaddress
import socket
from collections.abc import Collection, Sequence

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from turnout.errors import InputError
from turnout.server.capacity import Quota
from turnout.server.settings import ServerConfig
from turnout.validation import one_line

MAX_REDIRECTS = 5
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)


def is_remote(url: str) -> bool:
    """Returns whether a URL must be downloaded. A `data:` URL can be megabytes long."""
    return url[:8].lower().startswith(("http:", "https:"))


class HostAllowList:
    """The hosts of `--allowed-media-domains`. One that is listed with no port is allowed on any."""

    def __init__(self, entries: Collection[str]) -> None:
        self._hosts_and_ports = {_parse_host_and_port(entry) for entry in entries}
        self.hosts = {host for host, _ in self._hosts_and_ports}

    def check(self, url: URL) -> None:
        """Raises InputError unless the URL may be downloaded."""
        if url.scheme not in ("http", "https"):
            raise InputError("only http and https can be downloaded")
        if self._hosts_and_ports.isdisjoint({(url.raw_host, None), (url.raw_host, url.port)}):
            raise InputError(f"{url.host_port_subcomponent} is not in --allowed-media-domains")


def _parse_host_and_port(entry: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{entry}")
    except ValueError:
        url = URL()
    if not url.raw_host or set(entry) & set("/*@?#, "):
        raise InputError(
            f"allowed_media_domains takes hosts, such as example.com or [::1]:9000, not {entry!r}"
        )
    return url.raw_host, url.explicit_port


class _NonLocalResolver(aiohttp.ThreadedResolver):
    """A resolver that refuses local addresses, unless they are allowed themselves.

    Whoever controls an allowed name must not be able to point it at this machine, or at a
    link-local service.
    """

    def __init__(self, allow_list: HostAllowList) -> None:
        super().__init__()
        self._allow_list = allow_list

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        for result in results:
            address = ipaddress.ip_address(result["host"])
            if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
                address = address.ipv4_mapped
            is_allowed = host == "localhost" or str(address) in self._allow_list.hosts
            if _is_local(address) and not is_allowed:
                raise InputError(
                    f"{host} is at a local address, which is not in --allowed-media-domains"
                )
        return results


def _is_local(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return (
        address.is_loopback
        or address.is_link_local
        or address.is_unspecified
        or address.is_multicast
    )


class Downloader:
    """Fetches media by HTTP, within the server's limits on hosts, time and bytes."""

    def __init__(self, config: ServerConfig) -> None:
        self._allow_list = HostAllowList(config.allowed_media_domains)
        self._timeout = config.media_timeout
        self._max_bytes = config.max_body_bytes
        self._redirect_statuses = _REDIRECT_STATUSES if config.follow_media_redirects else ()

    async def fetch(self, urls: Sequence[str], quota: Quota) -> list[bytes]:
        """Returns the files of one request. The limits on time and bytes are for all together."""
        if not self._allow_list.hosts:
            raise InputError(
                "media are not downloaded unless --allowed-media-domains is set; send a data: URL"
            )
        files: list[bytes] = []
        bytes_left = self._max_bytes
        url = ""
        try:
            async with self._new_session() as session, asyncio.timeout(self._timeout):
                for url in urls:
                    content = await self._download(session, URL(url), bytes_left)
                    quota.charge_bytes(len(content))
                    bytes_left -= len(content)
                    files.append(content)
        except TimeoutError:
            cause = f"the request's downloads took over {self._timeout:g} s (--media-timeout)"
        except (ValueError, OSError, aiohttp.ClientError) as error:
            cause = one_line(error)[:300] or type(error).__name__
        else:
            return files
        raise InputError(f"cannot download {url[:200]!r}: {cause}")

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_NonLocalResolver(self._allow_list)),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity", "User-Agent": "turnout"},
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
        )

    async def _download(self, session: aiohttp.ClientSession, url: URL, max_bytes: int) -> bytes:
        """Returns one file. It follows redirects itself, to check each against the allow list."""
        for _ in range(MAX_REDIRECTS + 1):
            self._allow_list.check(url)
            async with session.get(url, allow_redirects=False) as response:
                if response.status in self._redirect_statuses and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                elif response.status == 200:
                    return await self._read_body(response, max_bytes)
                else:
                    raise InputError(f"its server answered with status {response.status}")
        raise InputError(f"it redirects more than {MAX_REDIRECTS} times")

    async def _read_body(self, response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
        declared_bytes = response.content_length or 0
        body = bytearray()
        while max(len(body), declared_bytes) <= max_bytes:
            chunk = await response.content.readany()
            if not chunk:
                return bytes(body)
            body += chunk
        raise InputError(
            f"the request's downloads are over {self._max_bytes:,} bytes (--max-body-bytes)"
        )
