"""The routes for probes, Prometheus and operators."""

import math

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from turnout.server.engine_client import EngineClient
from turnout.server.errors import ApiError
from turnout.server.health_probe import HealthProbe
from turnout.server.metrics import Metrics
from turnout.server.served_model import ServedModel
from turnout.server.settings import ServerConfig
from turnout.version import __version__

_HEALTH_METHODS = {
    "/health": ["GET", "HEAD"],
    "/ping": ["GET", "HEAD", "POST"],  # SageMaker's name for /health
    "/health_generate": ["GET", "HEAD"],
}
_PROBE_TIMEOUT = 20.0  # seconds


def public_routes(config: ServerConfig) -> set[tuple[str, str]]:
    """Returns the method and path of each route that answers everyone, with no key."""
    routes = {(method, path) for path, methods in _HEALTH_METHODS.items() for method in methods}
    if config.public_metrics:
        routes.add(("GET", "/metrics"))
    return routes


class MonitoringRoutes:
    """The handlers of those routes for one model."""

    def __init__(self, model: ServedModel, engine: EngineClient, metrics: Metrics) -> None:
        self._model = model
        self._metrics = metrics
        self._probe = HealthProbe(model, engine)

    def add_to(self, router: APIRouter) -> None:
        for path, methods in _HEALTH_METHODS.items():
            handler = self.health_generate if path == "/health_generate" else self.health
            router.add_api_route(path, handler, methods=methods)
        router.get("/metrics")(self.show_metrics)
        router.get("/plan")(self.show_plan)
        router.get("/version")(self.show_version)

    async def health(self) -> Response:
        self._probe.check_alive()
        return Response()

    async def health_generate(self, http_request: Request) -> Response:
        timeout = _parse_timeout(http_request.query_params.get("timeout_s"))
        await self._probe.check_generates(timeout)
        return Response()

    async def show_metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def show_plan(self) -> Response:
        return JSONResponse(self._model.plan)

    async def show_version(self) -> Response:
        return JSONResponse({"version": __version__})


def _parse_timeout(text: str | None) -> float:
    """Returns the seconds in the query parameter `timeout_s`, or raises a 400."""
    if text is None:
        return _PROBE_TIMEOUT
    refusal = ApiError(400, "timeout_s must be a number of seconds above 0", param="timeout_s")
    try:
        seconds = float(text)
    except ValueError:
        raise refusal from None
    if not 0 < seconds < math.inf:
        raise refusal
    return seconds
