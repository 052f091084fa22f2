"""The routes of OpenAI's API, and vLLM's two for tokens."""

import time
from datetime import UTC, datetime
from functools import partial

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from turnout import validation
from turnout.server.middleware import RequestContext
from turnout.server.openai import protocol
from turnout.server.openai.chat import ChatRenderer
from turnout.server.openai.completions import CompletionRenderer, translate_completion
from turnout.server.schema import Json
from turnout.server.serving import Serving


class OpenAIRoutes:
    """The handlers of those routes for one model."""

    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._model = serving.model
        self._preprocessor = serving.preprocessor
        self._created = int(time.time())

    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/chat/completions")(self.create_chat_completion)
        router.post("/v1/completions")(self.create_completion)
        router.post("/tokenize")(self.tokenize)
        router.post("/detokenize")(self.detokenize)
        if self._model.config.enable_tokenizer_info_endpoint:
            router.get("/tokenizer_info")(self.tokenizer_info)
        router.get("/v1/models")(self.list_models)
        router.get("/v1/models/{name:path}")(self.retrieve_model)

    async def create_chat_completion(self, http_request: Request) -> Response:
        context: RequestContext = http_request.state.context
        request = await self._serving.parse(context, protocol.ChatCompletionRequest)
        request.request_id = context.response_id(request.request_id)
        return await self._serving.chat(context, request, ChatRenderer(self._model, request))

    async def create_completion(self, http_request: Request) -> Response:
        context: RequestContext = http_request.state.context
        request = await self._serving.parse(context, protocol.CompletionRequest)
        request.request_id = context.response_id(request.request_id)
        context.quota.charge_completions(len(request.prompts) * request.n - 1)
        cache_salt = context.cache_salt(request.cache_salt)
        translate = partial(translate_completion, self._model, request, cache_salt=cache_salt)
        requests = await self._preprocessor.run(context, translate)
        renderer = CompletionRenderer(self._model, request)
        return await self._serving.generate(context, requests, renderer, stream=request.stream)

    async def tokenize(self, http_request: Request) -> Response:
        context: RequestContext = http_request.state.context
        content = await self._serving.parse_json(context)
        if isinstance(content, dict) and content.get("messages") is not None:
            chat = await self._serving.validate(context, protocol.TokenizeChatRequest, content)
            prompt = await self._serving.tokenize_chat(context, chat)
            return self._tokenize_response(prompt.token_ids, chat.return_token_strs)
        request = await self._serving.validate(context, protocol.TokenizeCompletionRequest, content)
        builder = self._model.long_prompt_builder
        encode = partial(builder.encode, request.prompt, request.add_special_tokens)
        token_ids = await self._preprocessor.run(context, encode)
        return self._tokenize_response(token_ids, request.return_token_strs)

    async def detokenize(self, http_request: Request) -> Response:
        context: RequestContext = http_request.state.context
        request = await self._serving.parse(context, protocol.DetokenizeRequest)
        model = self._model
        token_ids = request.tokens
        validation.integer(
            "the number of tokens", len(token_ids), 0, model.long_prompt_builder.max_length
        )
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            validation.integer("each of tokens", token_id, 0, model.validator.vocab_size - 1)
        text = await self._preprocessor.run(context, partial(model.tokenizer.decode, token_ids))
        return JSONResponse({"prompt": text})

    async def tokenizer_info(self) -> Response:
        tokenizer = self._model.tokenizer
        body = {
            "tokenizer_class": type(tokenizer).__name__,
            "bos_token": tokenizer.bos_token,
            "eos_token": tokenizer.eos_token,
            "pad_token": tokenizer.pad_token,
            "chat_template": self._model.config.chat_template or tokenizer.chat_template,
        }
        return JSONResponse(body)

    async def list_models(self) -> Response:
        cards = [self._model_card(name) for name in self._model.config.served_model_name]
        return JSONResponse({"object": "list", "data": cards})

    async def retrieve_model(self, name: str) -> Response:
        if not name:
            return await self.list_models()
        self._model.check_name(name)
        return JSONResponse(self._model_card(name))

    def _tokenize_response(self, token_ids: list[int], return_token_strs: bool) -> Response:
        token_strs = None
        if return_token_strs:
            token_strs = list(map(self._model.tokenizer.backend.id_to_token, token_ids))
        body = {
            "count": len(token_ids),
            "max_model_len": self._model.max_model_len,
            "tokens": token_ids,
            "token_strs": token_strs,
        }
        return JSONResponse(body)

    def _model_card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "turnout",
            "root": self._model.plan["model"]["name"],
            "max_model_len": self._model.max_model_len,
            # Anthropic's clients list models at the same path, and read these fields.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": self._model.max_model_len,
        }
