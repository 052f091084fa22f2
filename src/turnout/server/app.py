"""Assembles the ASGI app: each API's routes, the monitoring routes and the middleware."""

from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from turnout.server.anthropic.routes import AnthropicRoutes
from turnout.server.capacity import Capacity
from turnout.server.downloader import Downloader
from turnout.server.engine_client import EngineClient
from turnout.server.errors import ApiError
from turnout.server.metrics import Metrics
from turnout.server.middleware import RequestMiddleware
from turnout.server.monitoring import MonitoringRoutes, public_routes
from turnout.server.openai.routes import OpenAIRoutes
from turnout.server.preprocessor import Preprocessor
from turnout.server.request_log import ID_HEADERS, RequestLogMiddleware
from turnout.server.responses.routes import ResponsesRoutes
from turnout.server.root_path import RootPathMiddleware
from turnout.server.served_model import ServedModel
from turnout.server.serving import Serving


def make_app(
    model: ServedModel, engine: EngineClient, metrics: Metrics, downloader: Downloader
) -> FastAPI:
    """Returns the app that serves one model."""
    config = model.config
    app = FastAPI(openapi_url=None)
    serving = Serving(model, engine, Preprocessor(model, engine, downloader))
    OpenAIRoutes(serving).add_to(app.router)
    AnthropicRoutes(serving).add_to(app.router)
    ResponsesRoutes(serving).add_to(app.router)
    MonitoringRoutes(model, engine, metrics).add_to(app.router)
    app.exception_handler(HTTPException)(_raise_routing_error)

    # A request passes the middleware in the reverse of this order.
    capacity = Capacity(config.max_num_queued_reqs, max_bytes=model.host_memory // 4)
    app.add_middleware(
        RequestMiddleware, config=config, capacity=capacity, public_routes=public_routes(config)
    )
    if config.allowed_origins:
        # It runs before the key is checked, since a browser's preflight request carries none.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=ID_HEADERS,
        )
    app.add_middleware(
        RequestLogMiddleware,
        metrics=metrics,
        access_log=config.access_log,
        unlogged_paths=config.unlogged_paths,
    )
    if config.path_prefix:
        app.add_middleware(RootPathMiddleware, root_path=config.path_prefix, routes=app.routes)
    return app


async def _raise_routing_error(http_request: Request, error: HTTPException) -> NoReturn:
    """Raises the router's 404 or 405 as an ApiError, to be sent and logged like any other."""
    path = http_request.scope["path"]
    message = f"{http_request.method} {path[:200]}: {error.detail.lower()}"
    raise ApiError(error.status_code, message, headers=error.headers)
