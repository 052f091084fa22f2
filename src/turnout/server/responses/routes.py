"""The routes of OpenAI's Responses API."""

from functools import partial

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from turnout.server.errors import ApiError
from turnout.server.middleware import RequestContext
from turnout.server.responses.protocol import ResponsesRequest
from turnout.server.responses.renderer import ResponsesRenderer
from turnout.server.responses.translation import translate
from turnout.server.serving import Serving


class ResponsesRoutes:
    """The handlers of those routes for one model."""

    def __init__(self, serving: Serving) -> None:
        self._serving = serving

    def add_to(self, router: APIRouter) -> None:
        router.post("/v1/responses")(self.create_response)
        router.post("/v1/responses/input_tokens")(self.count_input_tokens)
        router.post("/v1/responses/compact")(self.refuse_compaction)
        stored = "/v1/responses/{response_id}"
        router.api_route(stored, methods=["GET", "DELETE"])(self.refuse_stored_response)
        router.get(f"{stored}/input_items")(self.refuse_stored_response)
        router.post(f"{stored}/cancel")(self.refuse_stored_response)

    async def create_response(self, http_request: Request) -> Response:
        context: RequestContext = http_request.state.context
        serving = self._serving
        request = await serving.parse(context, ResponsesRequest)
        translation = await serving.preprocessor.run(context, partial(translate, request))
        renderer = ResponsesRenderer(serving.model, request, translation.tools, context.request_id)
        with translation.reworded_errors():
            return await serving.chat(context, translation.chat_request, renderer)

    async def count_input_tokens(self, http_request: Request) -> Response:
        context: RequestContext = http_request.state.context
        serving = self._serving
        request = await serving.parse(context, ResponsesRequest)
        translation = await serving.preprocessor.run(context, partial(translate, request))
        with translation.reworded_errors():
            prompt = await serving.tokenize_chat(context, translation.chat_request)
        body = {"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)}
        return JSONResponse(body)

    async def refuse_compaction(self) -> Response:
        raise ApiError(404, "Turnout does not compact conversations; ask the model for a summary")

    async def refuse_stored_response(self, response_id: str) -> Response:
        message = f"the response {response_id[:200]!r} is not found: Turnout stores no responses"
        raise ApiError(404, message, param="response_id")
