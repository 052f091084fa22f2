"""The steps from a request's body to its response that the routes of every API share."""

from functools import partial
from typing import Any, TypeVar

from turnout.prompts.prompt import Prompt
from turnout.server.engine_client import EngineClient
from turnout.server.ipc import EngineRequest
from turnout.server.middleware import RequestContext
from turnout.server.openai.chat import translate_chat
from turnout.server.openai.conversation import chat_prompt, media_urls
from turnout.server.openai.protocol import ChatCompletionRequest, ConversationRequest
from turnout.server.preprocessor import Preprocessor
from turnout.server.response import GenerationResponse, Renderer
from turnout.server.schema import ModelRequest, parse_json
from turnout.server.served_model import ServedModel

Body = TypeVar("Body", bound=ModelRequest)


class Serving:
    """Validates requests for one model, and runs them on its engine.

    There is one path for a conversation. An API translates its request to a
    `ChatCompletionRequest`, and supplies the `Renderer` that writes the response.
    """

    def __init__(
        self, model: ServedModel, engine: EngineClient, preprocessor: Preprocessor
    ) -> None:
        self.model = model
        self.preprocessor = preprocessor
        self._engine = engine

    async def parse(self, context: RequestContext, body_type: type[Body]) -> Body:
        """Returns the request's body as a validated `body_type`."""
        content = await self.parse_json(context)
        return await self.validate(context, body_type, content)

    async def parse_json(self, context: RequestContext) -> Any:
        """Returns the JSON value in the request's body."""
        return await self.preprocessor.run(context, partial(parse_json, context.body))

    async def validate(self, context: RequestContext, body_type: type[Body], content: Any) -> Body:
        """Returns a JSON value as a `body_type`, which must not name another model."""
        request = await self.preprocessor.run(context, partial(body_type.from_json, content))
        self.model.check_name(request.model)
        return request

    async def chat(
        self, context: RequestContext, request: ChatCompletionRequest, renderer: Renderer
    ) -> GenerationResponse:
        """Returns the response that answers a conversation."""
        context.quota.charge_completions(request.n - 1)  # the middleware has charged the first
        cache_salt = context.cache_salt(request.cache_salt)
        translate = partial(translate_chat, self.model, request, cache_salt=cache_salt)
        requests = await self.preprocessor.run_with_media(context, media_urls(request), translate)
        return await self.generate(context, requests, renderer, stream=request.stream)

    async def tokenize_chat(self, context: RequestContext, request: ConversationRequest) -> Prompt:
        """Returns a conversation's prompt, which may be too long to run."""
        build = partial(chat_prompt, self.model, self.model.long_prompt_builder, request)
        return await self.preprocessor.run_with_media(context, media_urls(request), build)

    async def generate(
        self,
        context: RequestContext,
        requests: list[EngineRequest],
        renderer: Renderer,
        *,
        stream: bool,
    ) -> GenerationResponse:
        """Checks the requests' grammar, and returns the response that runs them."""
        await self.model.check_grammar(requests)
        return GenerationResponse(self._engine, context, requests, renderer, stream=stream)
