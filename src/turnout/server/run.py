"""The server's life: start the engine, serve, drain, and leave nothing behind."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import ssl
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, cast

import uvicorn
import uvloop

from turnout.config.engine import EngineConfig
from turnout.distributed.worker_process import run_worker_unless_driver
from turnout.process import allow_connections
from turnout.progress import progress_bar
from turnout.server.app import make_app
from turnout.server.browsers import BrowserCheck
from turnout.server.connection import Connection
from turnout.server.engine_client import EngineClient
from turnout.server.engine_process import EngineProcess
from turnout.server.media import Downloader
from turnout.server.metrics import Metrics
from turnout.server.served_model import ServedModel
from turnout.server.settings import ENGINE_TIMEOUT, ServerConfig
from turnout.server.watchdog import Watchdog

_THREADS = 8  # that prepare requests
_FAREWELL = 2.0  # seconds for errors to reach their clients
logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_serve` has them


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    """Returns once a signal has drained the server. Raises RuntimeError if the engine ends first."""
    run_worker_unless_driver(engine_config)
    downloader = Downloader(config)
    BrowserCheck(config)  # a bad entry is refused before the model loads
    allow_connections(
        2 * config.max_num_queued_reqs
    )  # those beyond the queue must still get their 429
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # until there is something to drain
    _check_certificate(config)
    with _bind(config) as listener, closing(EngineProcess(engine_config)) as process:
        with progress_bar(plain=True) as progress:
            model = ServedModel(config, process.wait_until_ready(progress))
        metrics = Metrics(model.name)
        watchdog = Watchdog(_engine_timeout(engine_config, config))
        engine = EngineClient(process, model.tokenizer.backend, metrics, watchdog)
        http = uvicorn.Config(
            make_app(model, engine, metrics, downloader),
            http=cast(Any, partial(Connection, patience=config.client_timeout)),
            ws="none",
            h11_max_incomplete_event_size=1 << 16,
            lifespan="off",
            log_config=None,
            access_log=config.access_log,
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so that it is they who close it
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
        )
        gc.freeze()
        with closing(model.grammar_check):
            uvloop.run(_serve(_Server(http), listener, engine, model))


def _engine_timeout(engine_config: EngineConfig, config: ServerConfig) -> float:
    if config.engine_timeout is not None:
        return config.engine_timeout
    return (
        engine_config.distributed_timeout_seconds
        if engine_config.tensor_parallel_size > 1
        else ENGINE_TIMEOUT
    )


def _check_certificate(config: ServerConfig) -> None:
    if config.ssl_certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                config.ssl_certfile, config.ssl_keyfile
            )
        except OSError as error:
            raise ValueError(
                f"cannot use the certificate {config.ssl_certfile} and its key: {error}"
            ) from error


def _bind(config: ServerConfig) -> socket.socket:
    """First, so that a port in use is not found after minutes of loading. Nothing connects until it listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in config.host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((config.host, config.port))
        listener.setsockopt(
            socket.SOL_SOCKET, socket.SO_REUSEADDR, 0
        )  # or a second server could bind it meanwhile
    except OSError as error:
        listener.close()
        raise ValueError(
            f"cannot listen on {config.host} port {config.port}: {error.strerror}"
        ) from error
    return listener


async def _serve(
    server: uvicorn.Server, listener: socket.socket, engine: EngineClient, model: ServedModel
) -> None:
    loop, config = asyncio.get_running_loop(), model.config
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    first, second = loop.create_future(), loop.create_future()

    def on_signal() -> None:
        with suppress(asyncio.InvalidStateError):
            (second if first.done() else first).set_result(None)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    death, terminated = await engine.connect(), engine.terminated
    listener.setsockopt(
        socket.SOL_SOCKET, socket.SO_REUSEADDR, 1
    )  # connections inherit it, so a restart can bind
    listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    address = f"{'https' if config.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    serving = asyncio.create_task(server.serve([listener]))
    if not config.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning("anyone who can reach %s can use this server: it has no --api-key", address)
    print(f"turnout: serving {model.name} at {address}", file=sys.stderr, flush=True)

    any_of = partial(asyncio.wait, return_when=asyncio.FIRST_COMPLETED)
    await any_of([first, terminated, death, serving])
    server.should_exit = True
    if not death.done():
        print(
            "turnout: finishing the open requests; a second signal ends them now",
            file=sys.stderr,
            flush=True,
        )
    await any_of([second, death, serving], timeout=config.shutdown_timeout)
    failure = death.result() if death.done() else None  # before closing ends that task too
    engine.quit()
    await any_of([serving], timeout=_FAREWELL)
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await serving
    if failure or not first.done():
        raise RuntimeError(failure or f"{terminated.result()} got SIGTERM")
