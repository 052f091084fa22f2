"""Prepares requests off the event loop, so that other requests' tokens keep flowing."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from turnout.platforms.host import usable_cores
from turnout.server.capacity import Quota
from turnout.server.downloader import Downloader, is_remote
from turnout.server.engine_client import EngineClient
from turnout.server.media_pool import MediaPool
from turnout.server.middleware import RequestContext
from turnout.server.served_model import ServedModel

T = TypeVar("T")
Downloads = Mapping[str, bytes]  # by URL
MediaUrls = Mapping[str, Sequence[str | None]]  # by kind; None for an item that has no URL

_LARGE_BODY_BYTES = 1 << 18
_MAX_LARGE_BODY_THREADS = 4


class Preprocessor:
    """Runs the work that takes longer as a request grows: parsing, tokenizing and decoding."""

    def __init__(self, model: ServedModel, engine: EngineClient, downloader: Downloader) -> None:
        self._model = model
        self._engine = engine
        self._downloader = downloader
        self._media_pool = MediaPool()
        num_threads = min(max(usable_cores() // 2, 1), _MAX_LARGE_BODY_THREADS)
        self._large_body_executor = ThreadPoolExecutor(num_threads)

    async def run(self, context: RequestContext, work: Callable[[], T]) -> T:
        """Runs `work` on a thread. Large bodies have separate threads, to hold up no small one."""
        is_large = len(context.body) > _LARGE_BODY_BYTES
        executor = self._large_body_executor if is_large else None
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(executor, copy_context().run, work)  # for its log lines

    async def run_with_media(
        self, context: RequestContext, media: MediaUrls, build: Callable[[Downloads], T]
    ) -> T:
        """Downloads a conversation's remote media, and then runs `build` with them on a thread."""
        if not media:
            return await self._engine.unless_closed(self.run(context, partial(build, {})))
        self._model.prompts.check_counts(media)
        quota = context.quota
        downloads = await self._download(media.values(), quota)
        decode = partial(quota.charge_decoding, partial(build, downloads))
        with quota.budget.queued(quota):
            return await self._engine.unless_closed(self._media_pool.run(media.keys(), decode))

    async def _download(self, url_lists: Iterable[Sequence[str | None]], quota: Quota) -> Downloads:
        remote_urls = [url for urls in url_lists for url in urls if url and is_remote(url)]
        if not remote_urls:
            return {}
        distinct_urls = list(dict.fromkeys(remote_urls))
        files = await self._downloader.fetch(distinct_urls, quota)
        return dict(zip(distinct_urls, files, strict=True))
