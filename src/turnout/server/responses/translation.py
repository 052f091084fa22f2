"""Translates a Responses request to the chat request that answers it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from turnout.prompts.errors import PromptTooLongError, ReplyTooLongError
from turnout.server.errors import ApiError
from turnout.server.field_names import FieldNames
from turnout.server.openai.protocol import ChatCompletionRequest
from turnout.server.responses import item_types, protocol
from turnout.server.responses.conversation import to_messages
from turnout.server.responses.tools import ToolSet
from turnout.server.schema import Json

_PATHS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "continue_final_message": "input",
}
_PHRASES = {
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "input cannot be used with": "an incomplete last message cannot be continued with",
}
_NO_TRUNCATION = '"auto" is not supported; drop items yourself, or set truncate_prompt_tokens'
_UNFINISHED_STATUSES = ("in_progress", "incomplete")


@dataclass(frozen=True)
class Translation:
    """A chat request, and what its reply and its errors need to be translated back."""

    chat_request: ChatCompletionRequest
    tools: ToolSet
    names: FieldNames
    asks_for_truncation: bool

    @contextmanager
    def reworded_errors(self) -> Iterator[None]:
        """Puts the refusals that are raised in the block into the words of the Responses API."""
        with self.names.rewording_errors():
            try:
                yield
            except (PromptTooLongError, ReplyTooLongError) as error:
                if not self.asks_for_truncation:
                    raise
                message = f"truncation: {_NO_TRUNCATION} ({error})"
                raise ApiError(400, message, "truncation", "context_length_exceeded") from None


def translate(request: protocol.ResponsesRequest) -> Translation:
    """Returns the chat request, which is validated and limited as a client's own would be."""
    names = FieldNames(_PATHS, _PHRASES)
    tools = ToolSet(request)
    body = request.chat_fields()
    body.update(
        messages=to_messages(request, names),
        tools=_chat_tools(tools, names),
        tool_choice=tools.chat_tool_choice(),
        parallel_tool_calls=request.parallel_tool_calls,
        max_tokens=request.max_output_tokens,
        reasoning_effort=request.reasoning.effort,
        response_format=_response_format(request.text.format),
        logprobs=request.wants_logprobs,
        top_logprobs=request.top_logprobs,
        continue_final_message=_ends_unfinished(request),
    )
    with names.rewording_errors():
        chat_request = ChatCompletionRequest.from_json(body)
    return Translation(chat_request, tools, names, request.truncation == "auto")


def _chat_tools(tools: ToolSet, names: FieldNames) -> list[Json]:
    chat_tools = []
    for index, tool in enumerate(tools.offered()):
        names.add(f"tools[{index}]", tool.path)
        for field in ("name", "description", "parameters"):
            if field == "name" or tool.kind != "custom":
                names.add(f"tools[{index}].function.{field}", f"{tool.path}.{field}")
        function = {"name": tool.function_name, **tool.definition}
        chat_tools.append({"type": "function", "function": function})
    return chat_tools


def _response_format(text_format: protocol.TextFormat) -> Json:
    if text_format.type != "json_schema":
        return {"type": text_format.type}
    return {"type": "json_schema", "json_schema": {"schema": text_format.schema_}}


def _ends_unfinished(request: protocol.ResponsesRequest) -> bool:
    """Returns whether the input ends with an assistant's message that is to be continued."""
    match request.input:
        case [*_, item_types.Message(role="assistant", status=status)]:
            return status in _UNFINISHED_STATUSES
    return False
