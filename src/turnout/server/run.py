"""The server's life cycle: start the engine, serve, drain, and leave no process behind."""

import asyncio
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
import uvloop
from fastapi import FastAPI

from turnout.config.engine import EngineConfig
from turnout.distributed.worker_process import run_worker_unless_driver
from turnout.process.limits import allow_connections
from turnout.server.connection import TimeoutH11Protocol
from turnout.server.served_model import ServedModel
from turnout.server.settings import ServerConfig
from turnout.server.startup import Service, start_service
from turnout.server.stats_log import StatsLog

_MAX_HEADER_BYTES = 1 << 16
# This is longer than clients keep an idle connection, so that it is they who close it.
_KEEP_ALIVE_SECONDS = 75
_ERROR_FLUSH_SECONDS = 2.0  # for the last errors to reach their clients
logger = logging.getLogger(__name__)


class _HttpServer(uvicorn.Server):
    """uvicorn's server without its signal handlers, which `_ShutdownSignals` replaces."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _ShutdownSignals:
    """Futures for SIGINT and SIGTERM. The first signal drains the server; the second ends it."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.first: asyncio.Future[None] = loop.create_future()
        self.second: asyncio.Future[None] = loop.create_future()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._on_signal)

    def _on_signal(self) -> None:
        if not self.first.done():
            self.first.set_result(None)
        elif not self.second.done():
            self.second.set_result(None)


def serve(engine_config: EngineConfig, config: ServerConfig) -> None:
    """Serves until a signal drains the server. Raises RuntimeError if the engine ends first."""
    run_worker_unless_driver(engine_config)
    # Connections beyond the queue's length must still get their 429.
    allow_connections(2 * config.max_num_queued_reqs)

    with _bind(config) as listener, start_service(engine_config, config, _log_phase) as service:
        http_server = _make_http_server(service.app, config)
        uvloop.run(_serve_until_shutdown(http_server, listener, service))


def _log_phase(phase: str) -> None:
    logger.info("%s...", phase)


def check_certificate(config: ServerConfig) -> None:
    """Raises ValueError if the certificate or its key cannot be used."""
    if not config.ssl_certfile:
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile)
    except OSError as error:
        message = f"cannot use the certificate {config.ssl_certfile} and its key: {error}"
        raise ValueError(message) from error


def _bind(config: ServerConfig) -> socket.socket:
    """Returns a socket that is bound but does not listen yet, so that nothing can connect.

    Binding comes first, so that a port in use is not found after minutes of loading.
    """
    listener = socket.socket(config.address_family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((config.host, config.port))
        # With the option left on, a second server could bind the port while this one loads.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        listener.close()
        raise config.listen_error(error) from error
    return listener


def _make_http_server(app: FastAPI, config: ServerConfig) -> uvicorn.Server:
    protocol = partial(TimeoutH11Protocol, client_timeout=config.client_timeout)
    uvicorn_config = uvicorn.Config(
        app,
        http=cast(Any, protocol),
        ws="none",
        h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
        lifespan="off",
        log_config=None,
        access_log=False,  # `RequestLogMiddleware` writes it, with the request's id
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
    )
    return _HttpServer(uvicorn_config)


async def _serve_until_shutdown(
    http_server: uvicorn.Server, listener: socket.socket, service: Service
) -> None:
    engine = service.engine
    model = service.model
    signals = _ShutdownSignals()
    await service.connect()
    engine_ended = engine.output_handler
    # Connections inherit this option, so that a restarted server can bind the port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.listen(http_server.config.backlog)
    serving = asyncio.create_task(http_server.serve([listener]))
    _announce(listener, model)
    stats_interval = model.config.log_stats_interval
    if stats_interval:
        stats_log = asyncio.create_task(StatsLog(service.metrics).run(stats_interval))
        serving.add_done_callback(lambda _: stats_log.cancel())
    await _wait_for_any(signals.first, engine.terminated, engine_ended, serving)

    # Accept no more connections, and let the open requests finish.
    http_server.should_exit = True
    if not engine_ended.done():
        logger.info("finishing the open requests; a second signal ends them now")
    timeout = model.config.shutdown_timeout
    await _wait_for_any(signals.second, engine_ended, serving, timeout=timeout)

    # Fail the requests that remain. That ends the output handler too, so its result is read first.
    failure = engine_ended.result() if engine_ended.done() else None
    engine.shutdown()
    await _wait_for_any(serving, timeout=_ERROR_FLUSH_SECONDS)
    for connection in list(http_server.server_state.connections):
        connection.transport.abort()
    await serving

    if failure:
        raise RuntimeError(failure)
    if not signals.first.done():
        raise RuntimeError(f"{engine.terminated.result()} got SIGTERM")


async def _wait_for_any(*futures: "asyncio.Future[Any]", timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def _announce(listener: socket.socket, model: ServedModel) -> None:
    """Logs the server's URL, with a warning if other machines can use it without a key."""
    host, port = listener.getsockname()[:2]
    scheme = "https" if model.config.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    if not model.config.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning("anyone who can reach %s can use this server: it has no --api-key", url)
    logger.info("serving %s at %s", model.name, url)
