"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from turnout.server.anthropic import protocol
from turnout.server.anthropic.pings import PingingResponse
from turnout.server.anthropic.renderer import MessagesRenderer
from turnout.server.anthropic.translation import Translation
from turnout.server.middleware import RequestContext
from turnout.server.serving import Serving


class AnthropicRoutes:
    """The handlers of those routes for one model."""

    def __init__(self, serving: Serving) -> None:
        self._serving = serving

    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/messages")(self.create_message)
        router.post("/v1/messages/count_tokens")(self.count_tokens)

    async def create_message(self, http_request: Request) -> Response:
        serving = self._serving
        context: RequestContext = http_request.state.context
        request = await serving.parse(context, protocol.MessagesRequest)
        translation = Translation(serving.model, request)
        with translation.reworded_errors():
            chat = await serving.preprocessor.run(context, translation.to_chat)
            renderer = MessagesRenderer(serving.model, request, translation.eager_tools)
            response = await serving.chat(context, chat, renderer)
        return PingingResponse(response) if request.stream else response

    async def count_tokens(self, http_request: Request) -> Response:
        serving = self._serving
        context: RequestContext = http_request.state.context
        request = await serving.parse(context, protocol.CountTokensRequest)
        translation = Translation(serving.model, request)
        with translation.reworded_errors():
            chat = await serving.preprocessor.run(context, translation.to_chat)
            prompt = await serving.tokenize_chat(context, chat)
        return JSONResponse({"input_tokens": len(prompt.token_ids)})
