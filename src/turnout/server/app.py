"""Assembles the ASGI app: each API's routes, the monitoring routes and the middleware."""

from fastapi import APIRouter, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from turnout.server.capacity import Capacity
from turnout.server.downloader import Downloader
from turnout.server.engine_client import EngineClient
from turnout.server.errors import ApiError
from turnout.server.metrics import Metrics
from turnout.server.middleware import RequestMiddleware
from turnout.server.openai.routes import OpenAIRoutes
from turnout.server.preprocessor import Preprocessor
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
    _add_monitoring_routes(app.router, model, engine, metrics)
    app.exception_handler(HTTPException)(_routing_error)

    capacity = Capacity(config.max_num_queued_reqs, max_bytes=model.host_memory // 4)
    app.add_middleware(RequestMiddleware, config=config, capacity=capacity)
    if config.allowed_origins:
        # It is added last so that it runs first: a browser's preflight request carries no API key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
    return app


def _add_monitoring_routes(
    router: APIRouter, model: ServedModel, engine: EngineClient, metrics: Metrics
) -> None:
    @router.api_route("/health", methods=["GET", "HEAD"])
    async def show_health() -> Response:
        engine.check_alive()
        return Response()

    @router.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/plan")
    async def show_plan() -> Response:
        return JSONResponse(model.plan)


async def _routing_error(http_request: Request, error: HTTPException) -> Response:
    """Returns the router's 404 or 405 in the format of every other error."""
    path = http_request.scope["path"]
    message = f"{http_request.method} {path[:200]}: {error.detail.lower()}"
    body = ApiError(error.status_code, message).as_json_for(path)
    return JSONResponse(body, error.status_code, error.headers)
