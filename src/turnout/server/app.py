"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from turnout import validation
from turnout.platforms.host import usable_cores
from turnout.server import ipc
from turnout.server.capacity import Amount, Capacity
from turnout.server.engine_client import EngineClient
from turnout.server.errors import ApiError
from turnout.server.media import Downloader
from turnout.server.media_pool import MediaPool
from turnout.server.metrics import Metrics
from turnout.server.middleware import Guard, RequestContext
from turnout.server.openai import protocol
from turnout.server.openai.chat import ChatShape, chat_job
from turnout.server.openai.completions import CompletionShape, completion_jobs, prompts_of
from turnout.server.openai.conversation import Downloads, chat_prompt, media_parts
from turnout.server.response import GenerationResponse
from turnout.server.served_model import ServedModel

Body = TypeVar("Body", bound=protocol.Addressed)
T = TypeVar("T")
_LARGE_BODY_BYTES = 1 << 18


class Routes:
    """Whatever takes longer as a request grows runs on a thread, so that other requests' tokens keep flowing."""

    def __init__(
        self, model: ServedModel, engine: EngineClient, metrics: Metrics, downloader: Downloader
    ) -> None:
        self._model, self._engine, self._metrics, self._downloader = (
            model,
            engine,
            metrics,
            downloader,
        )
        self._created = int(time.time())
        self._decoders = MediaPool()
        self._large_body_threads = ThreadPoolExecutor(min(max(usable_cores() // 2, 1), 4))

    async def chat(self, http: Request) -> Response:
        visit: RequestContext = http.state.visit
        request = await self._read(protocol.ChatRequest, await self._parse(visit), visit)
        visit.share.take(completions=request.n - 1)
        job = await self._with_media(partial(chat_job, self._model, request), request, visit)
        jobs = _isolated([job], visit, request)
        await self._model.grammar_check.check(jobs[0])
        return GenerationResponse(self._engine, visit, jobs, ChatShape(self._model, request))

    async def completions(self, http: Request) -> Response:
        visit: RequestContext = http.state.visit
        request = await self._read(protocol.CompletionRequest, await self._parse(visit), visit)
        visit.share.take(completions=len(prompts_of(request)) * request.n - 1)
        jobs = await self._on_thread(visit, partial(completion_jobs, self._model, request))
        jobs = _isolated(jobs, visit, request)
        await self._model.grammar_check.check(jobs[0])  # they share their grammar
        return GenerationResponse(self._engine, visit, jobs, CompletionShape(self._model, request))

    async def tokenize(self, http: Request) -> Response:
        visit: RequestContext = http.state.visit
        model = self._model
        content = await self._parse(visit)
        request: protocol.TokenizeChat | protocol.TokenizeText
        if isinstance(content, dict) and content.get("messages") is not None:
            request = await self._read(protocol.TokenizeChat, content, visit)
            build = partial(chat_prompt, model, model.long_prompts, request)
            tokens = (await self._with_media(build, request, visit)).token_ids
        else:
            request = await self._read(protocol.TokenizeText, content, visit)
            encode = partial(model.long_prompts.encode, request.prompt, request.add_special_tokens)
            tokens = await self._on_thread(visit, encode)
        names = (
            list(map(model.tokenizer.backend.id_to_token, tokens))
            if request.return_token_strs
            else None
        )
        return JSONResponse(
            dict(count=len(tokens), max_model_len=model.context, tokens=tokens, token_strs=names)
        )

    async def detokenize(self, http: Request) -> Response:
        visit: RequestContext = http.state.visit
        model = self._model
        request = await self._read(protocol.Detokenize, await self._parse(visit), visit)
        validation.integer(
            "the number of tokens", len(request.tokens), 0, model.long_prompts.max_length
        )
        for token in (min(request.tokens, default=0), max(request.tokens, default=0)):
            validation.integer("each of tokens", token, 0, model.admission.vocab_size - 1)
        return JSONResponse(
            {
                "prompt": await self._on_thread(
                    visit, partial(model.tokenizer.decode, request.tokens)
                )
            }
        )

    async def models(self) -> Response:
        return JSONResponse(
            {"object": "list", "data": list(map(self._card, self._model.config.served_model_name))}
        )

    async def one_model(self, name: str) -> Response:
        self._model.check_name(protocol.Addressed(model=name))
        return JSONResponse(self._card(name)) if name else await self.models()

    async def health(self) -> Response:
        self._engine.check_alive()
        return Response()

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def plan(self) -> Response:
        return JSONResponse(self._model.plan)

    def _card(self, name: str) -> dict[str, Any]:
        about = dict(
            owned_by="turnout",
            root=self._model.plan["model"]["name"],
            max_model_len=self._model.context,
        )
        return dict(id=name, object="model", created=self._created, **about)

    async def _on_thread(self, visit: RequestContext, work: Callable[[], T]) -> T:
        """Runs a request's work off the event loop. Large bodies have their own threads, so none holds up the rest."""
        executor = self._large_body_threads if len(visit.body) > _LARGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    async def _parse(self, visit: RequestContext) -> Any:
        return await self._on_thread(visit, partial(protocol.parse, visit.body))

    async def _read(self, kind: type[Body], content: Any, visit: RequestContext) -> Body:
        request = await self._on_thread(visit, partial(kind.read, content))
        self._model.check_name(request)
        return request

    async def _with_media(
        self, build: Callable[[Downloads], T], request: protocol.Conversation, visit: RequestContext
    ) -> T:
        media = media_parts(request)
        if not media:
            return await self._engine.unless_closed(self._on_thread(visit, partial(build, {})))
        self._model.prompts.check_counts(media)
        urls = (part.url or "" for parts in media.values() for part in parts)
        remote = list(
            dict.fromkeys(url for url in urls if url[:8].lower().startswith(("http:", "https:")))
        )
        downloads = (
            dict(zip(remote, await self._downloader.fetch(remote, visit.share), strict=True))
            if remote
            else {}
        )
        decode = partial(visit.share.charge_decoding, partial(build, downloads))
        with visit.share.budget.queued(visit.share):
            return await self._engine.unless_closed(self._decoders.run(media, decode))


def _isolated(
    jobs: list[ipc.EngineRequest], visit: RequestContext, request: protocol.Generate
) -> list[ipc.EngineRequest]:
    """Returns the jobs in the cache scope of their API key and `cache_salt`.

    A cache hit shows in `cached_tokens` and in the time taken, so it would confirm a guess at another's prompt.
    """
    salt = (
        visit.tenant + (request.cache_salt or "").encode()
    )  # a server's tenants all have one length
    if not salt:
        return jobs
    return [job._replace(prompt=job.prompt.salted(salt)) for job in jobs]


def make_app(
    model: ServedModel, engine: EngineClient, metrics: Metrics, downloader: Downloader
) -> FastAPI:
    app, routes = FastAPI(openapi_url=None), Routes(model, engine, metrics, downloader)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.one_model)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/plan")(routes.plan)
    app.exception_handler(HTTPException)(_no_route)
    capacity = Capacity(Amount(model.config.max_num_queued_reqs, model.host_memory // 4))
    app.add_middleware(Guard, config=model.config, capacity=capacity)
    if (
        origins := model.config.allowed_origins
    ):  # outside the guard: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _no_route(http: Request, error: HTTPException) -> Response:
    message = f"{http.method} {http.scope['path'][:200]}: {error.detail.lower()}"
    return JSONResponse(
        ApiError(error.status_code, message).as_json(), error.status_code, error.headers
    )
