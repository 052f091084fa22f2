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
_REDIRECTS = (301, 302, 303, 307, 308)


class AllowList:
    """Of hosts. One that is listed with no port is allowed on any."""

    def __init__(self, entries: Collection[str]) -> None:
        self._allowed = {self._read(entry) for entry in entries}
        self.hosts = {host for host, _ in self._allowed}

    def check(self, url: URL) -> None:
        if url.scheme not in ("http", "https"):
            raise InputError("only http and https can be downloaded")
        if self._allowed.isdisjoint({(url.raw_host, None), (url.raw_host, url.port)}):
            raise InputError(f"{url.host_port_subcomponent} is not in --allowed-media-domains")

    @staticmethod
    def _read(entry: str) -> tuple[str | None, int | None]:
        try:
            url = URL(f"//{entry}")
        except ValueError:
            url = URL()
        if not url.raw_host or set(entry) & set("/*@?#, "):
            raise InputError(
                f"allowed_media_domains takes hosts, such as example.com or [::1]:9000, not {entry!r}"
            )
        return url.raw_host, url.explicit_port


class _Resolver(aiohttp.ThreadedResolver):
    """Whoever controls an allowed name must not be able to point it at this machine, or at a link-local service."""

    def __init__(self, allowed: AllowList) -> None:
        super().__init__()
        self._allowed = allowed

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        for each in found:
            address = ipaddress.ip_address(each["host"])
            address = getattr(address, "ipv4_mapped", None) or address
            local = (
                address.is_loopback
                or address.is_link_local
                or address.is_unspecified
                or address.is_multicast
            )
            if local and host != "localhost" and str(address) not in self._allowed.hosts:
                raise InputError(
                    f"{host} is at a local address, which is not in --allowed-media-domains"
                )
        return found


class Downloader:
    def __init__(self, config: ServerConfig) -> None:
        self._config, self._allowed = config, AllowList(config.allowed_media_domains)

    async def fetch(self, urls: Sequence[str], share: Quota) -> list[bytes]:
        """One request's files, which share the limits on time and bytes."""
        if not self._allowed.hosts:
            raise InputError(
                "media are not downloaded unless --allowed-media-domains is set; send a data: URL"
            )
        files: list[bytes] = []
        url = ""
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_Resolver(self._allowed)),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity", "User-Agent": "turnout"},
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
        )
        try:
            async with session, asyncio.timeout(self._config.media_timeout):
                for url in urls:
                    room = self._config.max_body_bytes - sum(map(len, files))
                    files.append(await self._follow(session, URL(url), room))
                    share.take(size=len(files[-1]))
        except TimeoutError:
            cause = f"the request's downloads took over {self._config.media_timeout:g} s (--media-timeout)"
        except (ValueError, OSError, aiohttp.ClientError) as error:
            cause = one_line(error)[:300] or type(error).__name__
        else:
            return files
        raise InputError(f"cannot download {url[:200]!r}: {cause}")

    async def _follow(self, session: aiohttp.ClientSession, url: URL, room: int) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            self._allowed.check(url)
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                elif response.status == 200:
                    return await self._read(response, room)
                else:
                    raise InputError(f"its server answered with status {response.status}")
        raise InputError(f"it redirects more than {MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse, room: int) -> bytes:
        body = bytearray()
        while max(len(body), response.content_length or 0) <= room:
            if not (piece := await response.content.readany()):
                return bytes(body)
            body += piece
        raise InputError(
            f"the request's downloads are over {self._config.max_body_bytes:,} bytes (--max-body-bytes)"
        )
