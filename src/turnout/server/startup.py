"""The start-up that `turnout serve` and `turnout run-batch` share: the engine, and its app."""

import asyncio
import gc
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

from fastapi import FastAPI

from turnout.config.engine import EngineConfig
from turnout.outputs.processor import OutputProcessor
from turnout.progress import progress_bar
from turnout.server.app import make_app
from turnout.server.downloader import Downloader
from turnout.server.engine_client import EngineClient
from turnout.server.engine_process import EngineProcess
from turnout.server.metrics import Metrics
from turnout.server.served_model import ServedModel
from turnout.server.settings import ENGINE_TIMEOUT, ServerConfig
from turnout.server.watchdog import EngineWatchdog

_PREPROCESSING_THREADS = 8


@dataclass(frozen=True)
class Service:
    """A loaded model, the client of its engine, and the ASGI app that answers requests with it."""

    model: ServedModel
    engine: EngineClient
    metrics: Metrics
    app: FastAPI

    async def connect(self) -> None:
        """Makes the app ready to take requests on the running event loop."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_PREPROCESSING_THREADS))
        await self.engine.connect()


@contextmanager
def start_service(
    engine_config: EngineConfig,
    config: ServerConfig,
    log_phase: Callable[[str], None] | None = None,
) -> Iterator[Service]:
    """Loads the model in the engine's process. Leaving the block ends every child process.

    Where there is no progress bar, `log_phase` writes the line for each phase of the start.
    """
    downloader = Downloader(config)  # which refuses bad settings before the model loads
    # Until there is something to drain, SIGTERM just exits.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    with closing(EngineProcess(engine_config)) as engine_process:
        with progress_bar(plain=True, log_phase=log_phase) as progress:
            model = ServedModel(config, engine_process.wait_until_ready(progress))
        metrics = Metrics(model.name)
        watchdog = EngineWatchdog(_engine_timeout(engine_config, config))
        output_processor = OutputProcessor(model.reply_format)
        engine = EngineClient(engine_process, output_processor, metrics, watchdog)
        app = make_app(model, engine, metrics, downloader)
        gc.freeze()
        with closing(model):
            yield Service(model, engine, metrics, app)


def _engine_timeout(engine_config: EngineConfig, config: ServerConfig) -> float:
    if config.engine_timeout is not None:
        return config.engine_timeout
    if engine_config.tensor_parallel_size > 1:
        return engine_config.distributed_timeout_seconds
    return ENGINE_TIMEOUT
